//! What `tokenizer_config.json`, `special_tokens_map.json` and `added_tokens.json` say together.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};
use tokenizers::AddedToken;

use crate::error::{Error, Result};
use crate::files::{self, Object};

pub(super) const FILE: &str = "tokenizer_config.json";

/// The roles that every tokenizer has, in the order in which their new tokens are given ids.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(super) struct Settings {
    /// `tokenizer_config.json` alone, or null.
    pub config: Value,
    /// The tokens that have a role, such as `bos_token`.
    pub named: Vec<(String, AddedToken)>,
    /// The special tokens that have none.
    pub extra: Vec<AddedToken>,
    /// The added tokens, by the ids that they were saved with.
    pub listed: BTreeMap<u64, AddedToken>,
}

impl Settings {
    /// `defaults` are the class's tokens for the roles that no file fills, and `saved` the added
    /// tokens of `tokenizer.json`.
    pub fn read(
        folder: &Path,
        config: Value,
        defaults: &[(&str, &str)],
        saved: &[Value],
    ) -> Result<Self> {
        // A config that lists its added tokens is the only source; older ones share the job.
        let own_list = config["added_tokens_decoder"].as_object();
        let older = |name| match own_list {
            Some(_) => Ok(Value::Null),
            None => files::object_or_null(&folder.join(name)),
        };
        let map = older("special_tokens_map.json")?;
        let named = named_tokens(defaults, &config, &map);
        let list = |file: &Value, key| file[key].as_array().cloned();
        let mut extra = list(&config, "extra_special_tokens")
            .filter(|tokens| !tokens.is_empty())
            .or_else(|| list(&config, "additional_special_tokens"));
        if let Some(more) = list(&map, "extra_special_tokens") {
            extra.get_or_insert_default().extend(more);
        }
        let fallback = list(&map, "additional_special_tokens").filter(|_| extra.is_none());
        let extra = extra.unwrap_or_default();

        let is_named = |text: &str| named.iter().any(|(_, token)| token.content == text);
        let mut listed = BTreeMap::new();
        let mut enter = |file: &str, id: Option<u64>, entry: &Value| {
            let special =
                entry["special"] == true || entry["content"].as_str().is_some_and(is_named);
            let problem = || Error::invalid(&folder.join(file), format!("bad added token {entry}"));
            let (id, token) = id.zip(token(entry, special)).ok_or_else(problem)?;
            listed.insert(id, token);
            Ok(())
        };
        for (id, entry) in own_list.into_iter().flatten() {
            enter(FILE, id.parse().ok(), entry)?;
        }
        for (text, id) in older("added_tokens.json")?.as_object().into_iter().flatten() {
            // Here transformers overlooks a special token that the config gives as an object.
            let has_role = |role: &&str| match map.get(role) {
                Some(entry) => entry == text || entry["content"] == *text,
                None => config[role] == *text,
            };
            let special = ROLES.iter().any(has_role) || extra.iter().any(|entry| entry == text);
            let entry = json!({"content": text, "special": special, "normalized": !special});
            enter("added_tokens.json", id.as_u64(), &entry)?;
        }
        for entry in saved.iter().filter(|_| own_list.is_none()) {
            enter("tokenizer.json", entry["id"].as_u64(), entry)?;
        }
        let extra = extra.iter().chain(fallback.iter().flatten());
        let extra = extra
            .filter_map(|entry| token(entry, entry.is_string() || entry["special"] == true))
            .collect();
        Ok(Self { config, named, extra, listed })
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.config[key] == true
    }

    /// The text of the token that has this role.
    pub fn text_of(&self, role: &str) -> Option<&str> {
        self.named.iter().find(|(key, _)| key == role).map(|(_, token)| token.content.as_str())
    }

    /// Each role with its token's text.
    pub fn roles(&self) -> Object {
        self.named
            .iter()
            .map(|(role, token)| (role.clone(), token.content.clone().into()))
            .collect()
    }

    pub fn special_tokens(&self) -> impl Iterator<Item = &AddedToken> {
        self.named.iter().map(|(_, token)| token).chain(&self.extra)
    }
}

/// A later source overrides an earlier one, even with null.
fn named_tokens(
    defaults: &[(&str, &str)],
    config: &Value,
    map: &Value,
) -> Vec<(String, AddedToken)> {
    let mut entries: Object = ROLES.iter().map(|&role| (role.into(), Value::Null)).collect();
    entries.extend(defaults.iter().map(|&(role, text)| (role.into(), text.into())));
    for file in [config, map] {
        let keys =
            file.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"));
        let own_roles = file["extra_special_tokens"].as_object().into_iter().flatten();
        entries.extend(keys.chain(own_roles).map(|(role, entry)| (role.clone(), entry.clone())));
    }
    entries.into_iter().filter_map(|(role, entry)| Some((role, token(&entry, true)?))).collect()
}

/// An entry is a token's text, or an object with its `content` and any of its options.
pub(super) fn token(entry: &Value, special: bool) -> Option<AddedToken> {
    let text = entry.as_str().or(entry["content"].as_str())?;
    let token = AddedToken::from(text, special)
        .single_word(entry["single_word"] == true)
        .lstrip(entry["lstrip"] == true)
        .rstrip(entry["rstrip"] == true);
    Some(token.normalized(entry["normalized"].as_bool().unwrap_or(!special)))
}
