//! Collects what the steps have to tell the user.

use crate::summary::Declined;

#[derive(Clone, Default)]
pub(crate) struct Notes {
    pub transforms: Vec<String>,
    pub declined: Vec<Declined>,
    /// Each kind of trouble with the sites that had it, so that it is told once.
    pub troubles: Vec<(String, Vec<String>)>,
}

impl Notes {
    pub(crate) fn decline(&mut self, transform: &str, reason: String) {
        self.declined.push(Declined { transform: transform.to_owned(), reason });
    }

    /// A warning about the whole job.
    pub(crate) fn tell(&mut self, trouble: &str) {
        self.troubles.push((trouble.to_owned(), Vec::new()));
    }

    pub(crate) fn warn(&mut self, trouble: &str, site: &str) {
        match self.troubles.iter_mut().find(|(known, _)| *known == trouble) {
            Some((_, sites)) => sites.push(site.to_owned()),
            None => self.troubles.push((trouble.to_owned(), vec![site.to_owned()])),
        }
    }

    pub(crate) fn sites_with(&self, trouble: &str) -> Vec<String> {
        let known = self.troubles.iter().find(|(known, _)| known == trouble);
        known.map(|(_, sites)| sites.clone()).unwrap_or_default()
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        let told = self.troubles.iter().map(|(trouble, sites)| match sites.split_first() {
            None => trouble.clone(),
            Some((first, [])) => format!("`{first}`: {trouble}"),
            Some((first, others)) => format!("`{first}` and {} more: {trouble}", others.len()),
        });
        told.collect()
    }
}
