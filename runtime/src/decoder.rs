//! Token ids to logits, with or without the KV cache, for any exporter's decoder graph.

mod cache;
mod feeds;
mod layout;
mod logits;
mod network;
mod probe;
mod replay;
mod state;

use std::path::Path;
use std::sync::Arc;

use ortq_folder::Config;
use ortq_graph::{Model, Role};

use crate::session::Adapted;
use crate::{Error, ModelFiles, Provider, Result, Runtime, SessionOptions};
pub use cache::Cache;
use feeds::Pass;
pub use feeds::{batch_feeds, prompt_feeds};
use layout::Layout;
pub(crate) use layout::not_a_decoder;
pub use logits::{Keep, Logits};
use network::Network;
pub use probe::{FINGERPRINT_FILE, compute_coarse_kl};

/// A language model that gives logits for token ids.
pub struct Decoder {
    main: Network,
    /// In optimum's legacy pair, the graph for every pass but the first.
    steps: Option<Network>,
    files: ModelFiles,
    config: Config,
}

impl Decoder {
    /// Opens an `.onnx` file, or a folder that holds one.
    ///
    /// On CUDA, it replays one probe of the model's fingerprint. If the result differs, the file is
    /// loaded as written; if it still differs, that is an error.
    pub fn open(
        runtime: &Runtime,
        path: impl AsRef<Path>,
        options: &SessionOptions,
    ) -> Result<Self> {
        let files = ModelFiles::locate(path.as_ref())?;
        let load = |options: &SessionOptions| Self::load(runtime, files.clone(), options);
        // The probe's passes would be in a profile.
        match options.provider == Provider::Cuda && options.profile.is_none() {
            true => probe::load_verified(load, options),
            false => load(options),
        }
    }

    fn load(runtime: &Runtime, files: ModelFiles, options: &SessionOptions) -> Result<Self> {
        let config = Config::read(&files.folder)?;
        let (main, steps) = files.pair();
        let main = Network::open(runtime, &main, &config, options)?;
        let steps =
            steps.map(|path| Network::open(runtime, &path, &config, options)).transpose()?;
        Ok(Self { main, steps, files, config })
    }

    /// Loads a model that is in no file, such as a checkpoint's export, without writing it. It runs
    /// on stock kernels. `folder` holds its config and tokenizer, and stands for the graph's path too.
    pub fn from_model(
        runtime: &Runtime,
        model: &Model,
        folder: &Path,
        options: &SessionOptions,
    ) -> Result<Self> {
        let (config, adapted) =
            (Config::read(folder)?, Adapted::for_unsaved_decoder(model, options)?);
        let main = Network::load(runtime, adapted, folder, &config, options)?;
        let files = ModelFiles { graph: folder.to_owned(), folder: folder.to_owned() };
        Ok(Self { main, steps: None, files, config })
    }

    /// Where the graph and its companion files lie.
    pub fn files(&self) -> &ModelFiles {
        &self.files
    }

    /// Why the graph runs on ONNX Runtime's kernels, more slowly, although ortq's were to take it; on
    /// CUDA, why it runs as written or without CUDA graphs. `None` if nothing went wrong.
    pub fn kernel_fallback(&self) -> Option<&str> {
        self.main.fallback().or_else(|| self.steps.as_ref()?.fallback())
    }

    /// The most tokens the model can read, if its config says.
    pub fn context_length(&self) -> Option<usize> {
        self.config.context_length()
    }

    /// Whether the graph has a KV cache. If not, [`Decoder::feed`] reads the whole sequence each time.
    pub fn has_cache(&self) -> bool {
        !self.layout().presents.is_empty()
    }

    /// Writes the [profile](SessionOptions::profile) now, and leaves later passes out of it.
    pub fn end_profile(&mut self) {
        self.steps.iter_mut().chain([&mut self.main]).for_each(Network::end_profile);
    }

    /// One pass over `tokens` that neither uses nor keeps a cache.
    pub fn logits(&mut self, tokens: &[u32], keep: Keep) -> Result<Logits> {
        self.feed(&mut Cache::recomputing(), tokens, keep)
    }

    /// An empty cache with room for `capacity` tokens. It grows if more are fed.
    pub fn cache(&self, capacity: usize) -> Cache {
        let capacity = capacity.min(self.context_length().unwrap_or(usize::MAX));
        Cache::new(self.has_cache().then(|| self.layout().clone()), capacity)
    }

    /// Reads `tokens` after those already in `cache`, and adds them to it.
    pub fn feed(&mut self, cache: &mut Cache, tokens: &[u32], keep: Keep) -> Result<Logits> {
        self.check(cache, tokens, tokens.len())?;
        let (past, kept) = (cache.width(), if keep == Keep::All { tokens.len() } else { 1 });
        let crosses_switch =
            self.config.rotary_switch().is_some_and(|at| past <= at && at < past + tokens.len());
        if cache.keeps_past() && !crosses_switch {
            return self.extend(cache, tokens, kept);
        }
        let all = [cache.tokens(), tokens].concat();
        if cache.keeps_past() {
            cache.truncate(0)?;
            return self.extend(cache, &all, kept);
        }
        let logits = self.read_afresh(&all, kept)?;
        cache.rows = vec![all];
        Ok(logits)
    }

    /// Reads one more token for each sequence in `cache`, giving a row of logits for each.
    pub(crate) fn step(&mut self, cache: &mut Cache, tokens: &[u32]) -> Result<Logits> {
        if let [_] = tokens {
            return self.feed(cache, tokens, Keep::Last);
        }
        self.check(cache, tokens, 1)?;
        if cache.keeps_past() {
            return self.pass(cache, tokens, 1);
        }
        cache.rows.iter_mut().zip(tokens).for_each(|(row, &token)| row.push(token));
        Logits::join(cache.rows.iter().map(|row| self.read_afresh(row, 1)).collect::<Result<_>>()?)
    }

    /// Keeps what `cache` can of the start of `tokens`, leaving at least one token to feed.
    pub fn rewind(&self, cache: &mut Cache, tokens: &[u32]) -> Result<()> {
        cache.truncate(self.reusable(cache, 0, tokens))
    }

    /// How many of the first `tokens` a row of `cache` can stand for, leaving at least one to feed.
    pub(crate) fn reusable(&self, cache: &Cache, row: usize, tokens: &[u32]) -> usize {
        let held = cache.rows.get(row).map_or(&[][..], Vec::as_slice);
        let common = held.iter().zip(tokens).take_while(|(old, new)| old == new).count();
        let common = common.min(tokens.len().saturating_sub(1));
        let crosses_switch =
            self.config.rotary_switch().is_some_and(|at| common <= at && at < held.len());
        if crosses_switch || common < held.len() && !cache.can_cut_back() { 0 } else { common }
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        self.main.layout.check_tokens(tokens)
    }

    /// Whether sequences that grow from `start` to `end` tokens can share one cache.
    pub(crate) fn steps_together(&self, start: usize, end: usize, padded: bool) -> bool {
        let crosses_switch = self.config.rotary_switch().is_some_and(|at| start <= at && at < end);
        let layout = self.layout();
        self.has_cache()
            && layout.batches
            && (layout.left_padding || layout.is_ragged || !padded)
            && !crosses_switch
    }

    /// Whether a pass after the first may read several tokens. Some exporters build the mask for one.
    pub(crate) fn reads_chunks(&self) -> bool {
        let layout = self.layout();
        self.steps.is_none()
            && !layout.one_token
            && !layout.misdeclared
            && !layout.has(Role::UseCacheBranch)
    }

    /// Why it cannot read several guessed tokens in one pass and then forget the wrong ones.
    pub(crate) fn obstacle_to_speculation(&self) -> Option<String> {
        match self.layout().pasts.iter().find(|past| !past.state.can_cut_back()) {
            _ if !self.has_cache() => Some("has no KV cache".to_owned()),
            Some(past) => Some(format!(
                "blends its tokens into the state `{}`, which cannot forget a wrong guess",
                past.name
            )),
            None if !self.reads_chunks() => {
                Some("reads only one token a pass after its prompt".to_owned())
            }
            None => None,
        }
    }

    /// The most tokens after `past` that one pass gives the logits that they get one by one.
    pub(crate) fn longest_pass(&self, past: usize) -> usize {
        self.config.rotary_switch().filter(|&at| past < at).map_or(usize::MAX, |at| at - past)
    }

    pub(crate) fn vocab_size(&self) -> Option<usize> {
        self.layout().vocab_size
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    fn layout(&self) -> &Arc<Layout> {
        &self.steps.as_ref().unwrap_or(&self.main).layout
    }

    fn check(&self, cache: &Cache, tokens: &[u32], width: usize) -> Result<()> {
        if cache.layout.as_ref().is_some_and(|layout| !Arc::ptr_eq(layout, self.layout())) {
            return Err(Error::Setting {
                name: "the cache",
                requirement: "one that this decoder made",
            });
        }
        self.check_tokens(tokens)?;
        match (cache.longest() + width, self.context_length()) {
            (tokens, Some(context)) if tokens > context => {
                Err(Error::ContextExceeded { tokens, context })
            }
            _ => Ok(()),
        }
    }

    fn read_afresh(&mut self, tokens: &[u32], keep: usize) -> Result<Logits> {
        if self.main.layout.one_token {
            return self.extend(&mut self.cache(tokens.len()), tokens, keep);
        }
        self.main.run_uncached(&Pass { tokens, past_lengths: &[0], past_width: 0, keep })
    }

    /// Adds `tokens` to one sequence in as few passes as the graph allows.
    fn extend(&mut self, cache: &mut Cache, tokens: &[u32], keep: usize) -> Result<Logits> {
        if self.reads_chunks() || cache.width() == 0 && !self.main.layout.one_token {
            return self.pass(cache, tokens, keep);
        }
        let mut kept = Vec::new();
        for (index, &token) in tokens.iter().enumerate() {
            let logits = self.pass(cache, &[token], 1)?;
            if index + keep >= tokens.len() {
                kept.push(logits);
            }
        }
        Logits::join(kept)
    }

    fn pass(&mut self, cache: &mut Cache, tokens: &[u32], keep: usize) -> Result<Logits> {
        let past_lengths: Vec<_> = cache.rows.iter().map(Vec::len).collect();
        let pass = Pass { tokens, past_lengths: &past_lengths, past_width: cache.width(), keep };
        let layout = self.layout().clone();
        let is_pairs_first = self.steps.is_some() && pass.past_width == 0;
        let network = self.steps.as_mut().filter(|_| !is_pairs_first).unwrap_or(&mut self.main);
        let logits = if layout.in_place && !is_pairs_first {
            network.run_in_place(&pass, cache)?
        } else {
            network.run_replacing(&pass, &layout, cache)?
        };
        cache
            .rows
            .iter_mut()
            .zip(tokens.chunks(pass.width()))
            .for_each(|(row, new)| row.extend(new));
        Ok(logits)
    }
}
