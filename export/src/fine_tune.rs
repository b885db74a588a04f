//! A PEFT adapter on its base model, merged into each weight as that is read.

mod entries;
mod experts;
mod update;

use std::path::{Path, PathBuf};

use ortq_folder::Adapter;
use ortq_graph::Model;

use self::experts::{ExpertTarget, UpCache};
use crate::architecture::Outline;
use crate::checkpoint::{self, Stored, Tensors};
use crate::error::{Error, Result};
use crate::names::HEAD;
use crate::source::Source;
use crate::weights::is_derived;
use crate::wrappers::{Located, unwrapped_name};

/// A LoRA or DoRA adapter with the float checkpoint that it was trained on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FineTune {
    /// The checkpoint's folder.
    pub base: PathBuf,
    /// The adapter.
    pub adapter: Adapter,
}

impl FineTune {
    /// Reads nothing yet.
    pub fn new(base: impl Into<PathBuf>, adapter: Adapter) -> Self {
        Self { base: base.into(), adapter }
    }

    /// As [`export`](crate::export) would give the merged checkpoint.
    pub fn export(&self) -> Result<Model> {
        Ok(Model::new(self.open()?.build()?.0))
    }

    /// As [`notes`](crate::notes).
    pub fn notes(&self) -> Result<Vec<String>> {
        Ok(self.open()?.build()?.1)
    }

    /// Fills `destination` with the merged model's config and tokenizer. It can then be the
    /// `source` of [`write_folder`](crate::write_folder).
    pub fn write_companions(&self, destination: &Path) -> Result<()> {
        let Outline { vocabulary, tied, .. } = *self.open()?.outline();
        Ok(self.adapter.write_companions(&self.base, vocabulary, tied, destination)?)
    }

    fn open(&self) -> Result<Source> {
        Source::open_with(&self.base, |located, outline| merge(&self.adapter, located, outline))
    }
}

/// Puts the adapter's changes into the base's tensors, and fits `outline` to them.
fn merge(adapter: &Adapter, located: &mut Located, outline: &mut Outline) -> Result<Vec<String>> {
    let (path, format) = adapter.weights()?;
    let misfit = |reason: String| Error::Adapter { path: path.clone(), reason };
    let modules = entries::by_module(checkpoint::open_file(&path, format)?).map_err(misfit)?;
    let Located { tensors, outside, .. } = located;
    let (table_module, root) = (outline.in_body(outline.names.tokens), outline.names.root);
    let [table, head] = [&table_module, HEAD].map(|module| format!("{module}.weight"));
    let shared = shared_table(tensors, [&table, &head], outline.tied)?;
    if let Some(shared) = &shared {
        tensors.extend([&table, &head].map(|name| (name.clone(), shared.clone())));
    }

    let (mut placed, mut notes) = (Vec::new(), Vec::new());
    let (up_cache, mut has_expert_updates) = (UpCache::default(), false);
    for (module, entries) in &modules {
        if let Some(target) = ExpertTarget::find(adapter, module) {
            let block = unwrapped_name(&target.block);
            let block = format!("{root}{}", block.strip_prefix(root).unwrap_or(&block));
            target.merge(tensors, &block, entries, adapter, &up_cache).map_err(misfit)?;
            has_expert_updates = true;
            continue;
        }
        let own = unwrapped_name(module);
        let holds = |name: &String| entries.targets(name).any(|name| tensors.contains_key(&name));
        // transformers 5 renames Granite's `router.layer` to `router`.
        let candidates =
            [own.clone(), format!("{root}{own}")].map(|name| [name.clone(), name + ".layer"]);
        match candidates.into_iter().flatten().find(holds) {
            Some(name) => placed.push((name, module, entries)),
            // Such as the image encoder of a multimodal model.
            None if is_derived(&own) || outside.contains(&format!("{own}.weight")) => {}
            None => return Err(misfit(format!("the base model has no module {module:?}"))),
        }
    }
    if placed.is_empty() && !has_expert_updates {
        return Err(misfit("it changes none of the text model's weights".to_owned()));
    }

    // While training, a tied head and table are one parameter, with adapters of their own on top.
    let is_end = |name: &str| name == table_module || name == HEAD;
    let ends = || placed.iter().filter(|(name, ..)| shared.is_some() && is_end(name));
    for (name, module, entries) in ends() {
        let other = if name == HEAD { &table } else { &head };
        if let Some(common) = entries.shared_weight(adapter.saves_whole(module)) {
            tensors.insert(other.clone(), common.clone());
        }
    }
    for (name, _, entries) in &placed {
        entries.replace(tensors, name, is_end(name)).map_err(misfit)?;
    }
    // A tied head takes the table's trained tokens unless it has its own, and its LoRA adds to them.
    let head_has_tokens =
        ends().any(|(name, _, entries)| name == HEAD && entries.has_trained_tokens());
    for (name, module, entries) in &placed {
        entries.replace_tokens(tensors, name, (adapter, module)).map_err(misfit)?;
        if shared.is_some() && *name == table_module && !head_has_tokens {
            entries.replace_tokens(tensors, HEAD, (adapter, module)).map_err(misfit)?;
        }
    }
    for (name, module, entries) in &placed {
        let is_transposed = outline.names.inputs_first && name != HEAD;
        entries.update(tensors, name, (adapter, module), is_transposed).map_err(misfit)?;
    }

    if let Some(&[rows, _]) = tensors.get(&table).map(|table| table.shape.as_slice()) {
        outline.vocabulary = rows;
    }
    if shared.is_some() {
        if ends().next().is_none() || shared_table(tensors, [&table, &head], true)?.is_some() {
            tensors.remove(&head);
        } else {
            outline.tied = false;
            notes.push(format!(
                "the adapter makes `{HEAD}` differ from the token table that it was tied to, so both are stored"
            ));
        }
    }
    Ok(notes)
}

/// The one matrix that serves as both the token table and the head, if one does.
fn shared_table(tensors: &Tensors, names: [&String; 2], tied: bool) -> Result<Option<Stored>> {
    Ok(match names.map(|name| tensors.get(name).filter(|_| tied)) {
        [Some(table), Some(head)] => table.same_values(head)?.then(|| table.clone()),
        [table, head] => table.or(head).cloned(),
    })
}
