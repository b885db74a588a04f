//! Listing one repository on the Hub, and downloading its files into the cache.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::cache::Cache;
use super::client::{self, Client, Response, header};
use super::failure::Failure;
use super::id::{Kind, RepositoryId, is_commit, is_inside};
use crate::progress::Progress;

const ATTEMPTS: u32 = 3;
const PAUSE: Duration = Duration::from_millis(500);
/// The Hub counts requests in windows of five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(330);
/// Smaller files arrive too fast to be worth a progress bar.
const REPORTED_BYTES: u64 = 1 << 22;
/// These keep a listing that never ends from filling memory or time.
const MOST_FILES: usize = 200_000;
const MOST_PAGES: usize = 4_000;
const MOST_PAGE_BYTES: u64 = 64 << 20;
const IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const IN_PATH: &AsciiSet = &IN_SEGMENT.remove(b'/');

pub struct Repository<'a> {
    pub cache: Cache,
    kind: Kind,
    id: &'a RepositoryId,
    client: Client,
    progress: &'a Progress,
}

/// A revision's commit, and its files' names.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

impl<'a> Repository<'a> {
    pub fn open(kind: Kind, id: &'a RepositoryId, progress: &'a Progress) -> Result<Self> {
        Ok(Self {
            cache: Cache::of(kind, id),
            kind,
            id,
            client: Client::from_environment()?,
            progress,
        })
    }

    pub fn list(&self, revision: &str) -> Result<Listing, Failure> {
        #[derive(Deserialize)]
        struct Information {
            sha: Option<String>,
            siblings: Option<Vec<Sibling>>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let url = self.api(&format!("revision/{}", utf8_percent_encode(revision, IN_SEGMENT)));
        let (Information { sha, siblings }, _) = self.page(&url)?;
        let commit = sha.filter(|commit| is_commit(commit));
        let files = siblings.into_iter().flatten().map(|file| file.rfilename);
        Ok(Listing {
            commit: commit.ok_or(Failure::Garbled("it names no commit".into()))?,
            files: files.filter(|name| is_inside(name)).collect(),
        })
    }

    /// Each file's name and size, from all pages of the listing.
    pub fn tree(&self, commit: &str) -> Result<BTreeMap<String, u64>, Failure> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
            #[serde(default)]
            size: u64,
        }

        let (mut url, mut files) =
            (self.api(&format!("tree/{commit}?recursive=true")), BTreeMap::new());
        for _ in 0..MOST_PAGES {
            let (entries, next): (Vec<Entry>, _) = self.page(&url)?;
            let plain =
                entries.into_iter().filter(|one| one.r#type == "file" && is_inside(&one.path));
            files.extend(plain.map(|entry| (entry.path, entry.size)));
            match next.filter(|_| files.len() < MOST_FILES) {
                Some(next) => url = next,
                None => return Ok(files),
            }
        }
        Err(Failure::Garbled(format!("its listing has more than {MOST_PAGES} pages")))
    }

    /// Puts one file into the commit's snapshot. A file that is already there costs no request.
    pub fn download(&self, commit: &str, name: &str) -> Result<(), Failure> {
        let file = self.cache.snapshot(commit).join(name);
        if !is_inside(name) {
            return Err(Failure::Garbled("it names a file outside the repository".into()));
        }
        if file.exists() {
            return Ok(());
        }
        let path = utf8_percent_encode(name, IN_PATH);
        let url = format!("{}/{}/resolve/{commit}/{path}", self.client.endpoint, self.web_page());
        let head = self.retried(|| self.accepted(self.client.head(&url)?))?;
        let etag = header(&head, "x-linked-etag").or(header(&head, "etag"));
        let blob = self
            .cache
            .blob(etag.map_or(&url, |tag| tag.trim_start_matches("W/").trim_matches('"')));
        let length = header(&head, "content-length").filter(|_| head.status().is_success());
        let size = header(&head, "x-linked-size").or(length).and_then(|size| size.parse().ok());

        let unwritable = |cause| Failure::Cache(file.clone(), cause);
        let lock = self.cache.lock_file(&blob).map_err(unwritable)?;
        let is_locked = self.wait_for(&lock, name)?;
        if !file.exists() && !blob.exists() {
            // Under the lock, a fixed name replaces what a killed run left.
            let owner = if is_locked { "ortq".to_owned() } else { std::process::id().to_string() };
            let partial = blob.with_added_extension(format!("{owner}.incomplete"));
            let stored = self.fetch(&url, (name, size), &partial);
            let stored = stored.and_then(|()| fs::rename(&partial, &blob).map_err(unwritable));
            stored.inspect_err(|_| drop(fs::remove_file(&partial)))?;
        }
        self.cache.link(&blob, commit, name).map_err(unwritable)
    }

    /// False on a file system that has no locks.
    fn wait_for(&self, lock: &File, name: &str) -> Result<bool, Failure> {
        loop {
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    self.progress.stage(&format!("waiting for another process to download {name}"));
                    self.progress.pause(PAUSE)?;
                }
                outcome => return Ok(outcome.is_ok()),
            }
        }
    }

    /// An attempt goes on from where the one before it broke off.
    fn fetch(
        &self,
        url: &str,
        (name, size): (&str, Option<u64>),
        path: &Path,
    ) -> Result<(), Failure> {
        let unwritable = |cause| Failure::Cache(path.to_owned(), cause);
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(unwritable)?;
        let _ = fs::remove_file(path);
        let mut file = File::create_new(path).map_err(unwritable)?;
        let (stage, mut buffer, mut done) = (format!("downloading {name}"), vec![0; 1 << 18], 0);
        self.retried(|| {
            let start = if size.is_some_and(|size| done < size) { done } else { 0 };
            let response = self.client.get(url, start)?;
            // The Hub has just agreed to serve the file, so it is a storage server's link that failed.
            if let status @ (403 | 416) = response.status().as_u16() {
                done = 0;
                return Err(Failure::Garbled(format!("the link to {name} gave HTTP {status}")));
            }
            let response = self.accepted(response)?;
            done = if response.status() == 206 { start } else { 0 };
            file.set_len(done)
                .and_then(|()| file.seek(io::SeekFrom::End(0)))
                .map_err(unwritable)?;
            let most = size.map_or(u64::MAX, |size| size.saturating_add(1) - done);
            let mut body = response.into_body().into_reader().take(most);
            while let count @ 1.. =
                body.read(&mut buffer).map_err(|error| self.client.failure(error))?
            {
                file.write_all(&buffer[..count]).map_err(unwritable)?;
                done += count as u64;
                if let Some(size @ REPORTED_BYTES..) = size {
                    self.progress.update(&stage, (done >> 10) as usize, (size >> 10) as usize);
                }
                self.progress.check_cancelled()?;
            }
            match size {
                Some(size) if size != done => {
                    let came = std::mem::take(&mut done);
                    Err(Failure::Garbled(format!("{name} came with {came} bytes of {size}")))
                }
                _ => file.sync_all().map_err(unwritable),
            }
        })
    }

    /// A JSON answer, and the address of the next page if there is one.
    fn page<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>), Failure> {
        self.retried(|| {
            let mut response = self.accepted(self.client.get(url, 0)?)?;
            let body = response.body_mut().with_config().limit(MOST_PAGE_BYTES).read_to_vec();
            let value = serde_json::from_slice(&body.map_err(|error| self.client.failure(error))?);
            let value =
                value.map_err(|_| Failure::Garbled("it is not the JSON of a listing".into()))?;
            Ok((value, client::next_page(url, &response)))
        })
    }

    fn accepted(&self, response: Response) -> Result<Response, Failure> {
        let (name, status) = (self.id.name.clone(), response.status().as_u16());
        Err(match (status, header(&response, "x-error-code")) {
            (..300, _) => return Ok(response),
            (300..=399, _) if header(&response, "x-linked-etag").is_some() => return Ok(response),
            (_, Some("GatedRepo")) => Failure::Gated { name, page: self.web_page() },
            (_, Some("RevisionNotFound")) => {
                Failure::NoRevision { name, revision: self.id.revision.clone() }
            }
            (404, Some("EntryNotFound")) => Failure::Refused { status, retry_after: None },
            (401 | 403 | 404, _) => Failure::NotServed { name, status },
            _ => Failure::Refused { status, retry_after: client::retry_after(&response) },
        })
    }

    fn retried<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        for failures in 1..ATTEMPTS {
            match attempt() {
                Err(failure @ Failure::Refused { retry_after: Some(asked), .. }) => {
                    if asked > LONGEST_PAUSE || !failure.is_passing() {
                        return Err(failure);
                    }
                    self.progress.note(&format!("the Hub asks for a pause of {asked:?}"));
                    self.progress.pause(asked + PAUSE)?;
                }
                Err(failure) if failure.is_passing() => self.progress.pause(PAUSE * failures)?,
                outcome => return outcome,
            }
        }
        attempt()
    }

    fn api(&self, route: &str) -> String {
        format!("{}/api/{}/{}/{route}", self.client.endpoint, self.kind.plural(), self.id.name)
    }

    /// The repository's path on the Hub's site.
    fn web_page(&self) -> String {
        match self.kind {
            Kind::Model => self.id.name.clone(),
            Kind::Dataset => format!("datasets/{}", self.id.name),
        }
    }
}
