//! The ids of special tokens, which three config files give under the same keys.

use serde_json::Value;

#[derive(Clone, Debug, Default)]
pub(crate) struct TokenIds {
    pub bos: Vec<u32>,
    pub eos: Vec<u32>,
    pub pad: Vec<u32>,
}

impl TokenIds {
    pub const KEYS: [&str; 3] = ["bos_token_id", "eos_token_id", "pad_token_id"];

    /// Each key holds one id or a list of them. Some configs write -1 for none.
    pub fn read(section: &Value) -> Self {
        let [bos, eos, pad] = Self::KEYS.map(|key| {
            let value = &section[key];
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            list.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
        });
        Self { bos, eos, pad }
    }
}

/// Each id once, where it first comes.
pub(crate) fn distinct<'a>(lists: impl IntoIterator<Item = &'a [u32]>) -> Vec<u32> {
    let mut seen = std::collections::BTreeSet::new();
    lists.into_iter().flatten().copied().filter(|&id| seen.insert(id)).collect()
}
