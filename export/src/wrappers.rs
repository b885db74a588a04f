//! Finds the model among a checkpoint's tensors, whatever it was wrapped in when they were saved.

use std::collections::BTreeSet;

use crate::architecture::Outline;
use crate::checkpoint::{Tensors, insert_once};
use crate::error::{Error, Result};
use crate::names::HEAD;
use crate::per_layer;

/// What `torch.compile`, data parallelism, FSDP and activation checkpointing put in a name, at any depth.
pub(crate) const WRAPPERS: [&str; 4] =
    ["_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];

pub(crate) struct Located {
    /// Named as a text-only model with a head would store them.
    pub tensors: Tensors,
    /// The names that lie outside the model, such as a value head's.
    pub outside: Vec<String>,
    /// The wrappers' parts of the names, which were dropped.
    pub dropped: BTreeSet<String>,
}

pub(crate) fn locate(stored: Tensors, model: &Outline) -> Result<Located> {
    let mut dropped = BTreeSet::new();
    let mut unwrapped = Tensors::new();
    for (name, tensor) in stored {
        let wrappers = name.split('.').filter(|part| WRAPPERS.contains(part));
        dropped.extend(wrappers.map(|wrapper| format!("{wrapper}.")));
        insert_once(&mut unwrapped, unwrapped_name(&name), tensor)?;
    }

    let root = model.names.root;
    let body = body_prefix(&unwrapped, model)?;
    let is_wrapped = !body.is_empty() && body != root;
    if is_wrapped {
        let wrapper = body.strip_suffix(root).filter(|wrapper| wrapper.ends_with('.'));
        dropped.insert(wrapper.unwrap_or(&body).to_owned());
    }
    let (mut tensors, mut outside) = (Tensors::new(), Vec::new());
    for (name, tensor) in unwrapped {
        let own = match (prefix_of(&name, HEAD), name.strip_prefix(&body)) {
            // The head lies beside the body, or in one of the modules round it.
            (Some(prefix), _) if body.starts_with(prefix) => name[prefix.len()..].to_owned(),
            (Some(_), _) if is_wrapped => {
                return Err(Error::tensor(&name, "may or may not be this model's head"));
            }
            (_, Some(inside)) if body.is_empty() && inside.starts_with(root) => name,
            (_, Some(inside)) => format!("{root}{inside}"),
            // transformers takes each name with or without the root.
            _ if !is_wrapped && is_of_body(&name, model) => format!("{root}{name}"),
            _ => {
                outside.push(name);
                continue;
            }
        };
        insert_once(&mut tensors, own, tensor)?;
    }
    Ok(Located { tensors, outside, dropped })
}

/// A tensor's or a module's name without the wrappers that may stand at any depth.
pub(crate) fn unwrapped_name(name: &str) -> String {
    let own: Vec<_> = name.split('.').filter(|part| !WRAPPERS.contains(part)).collect();
    own.join(".").replacen("language_model.", "", 1)
}

/// What stands in place of the root, judged by the token table's name.
fn body_prefix(tensors: &Tensors, model: &Outline) -> Result<String> {
    let root = model.names.root;
    let prefixes = |module: &str| -> BTreeSet<_> {
        let module = model.in_body(module);
        let module = module.strip_prefix(root).unwrap_or(&module);
        tensors.keys().filter_map(|name| prefix_of(name, module)).collect()
    };
    // A tied table may be stored as the head alone.
    let mut found = prefixes(model.names.tokens);
    if found.is_empty() {
        found = prefixes(&format!("{}.0.{}", model.names.layers, model.names.mixer_norm));
    }
    let usual = [root, ""].into_iter().find(|usual| found.contains(usual));
    let mut found = found.into_iter();
    match (usual, found.next(), found.next()) {
        (None, Some(first), Some(second)) => Err(Error::tensor(
            &format!("{}.weight", model.in_body(model.names.tokens)),
            format!("may be that of the model under {first:?} or under {second:?}; save one alone"),
        )),
        (usual, only, _) => Ok(usual.or(only).unwrap_or(root).to_owned()),
    }
}

/// Whether a name without the root is in one of the body's own modules.
fn is_of_body(name: &str, model: &Outline) -> bool {
    let name = format!("{}{name}", model.names.root);
    let modules = [model.names.tokens, model.names.layers, model.names.final_norm];
    let modules = modules.into_iter().chain(model.learned_positions.map(|table| table.name));
    let mut modules = modules.chain(model.per_layer.iter().flat_map(|_| per_layer::MODULES));
    modules.any(|module| prefix_of(&name, &model.in_body(module)) == Some(""))
}

/// The modules round `module`, if `name` lies in one of that name.
fn prefix_of<'a>(name: &'a str, module: &str) -> Option<&'a str> {
    let starts = name.match_indices(module).map(|(start, _)| start);
    let mut splits = starts.map(|start| (&name[..start], &name[start + module.len()..]));
    let is_whole = |(before, after): &(&str, &str)| {
        (before.is_empty() || before.ends_with('.')) && after.starts_with('.')
    };
    splits.find(is_whole).map(|(before, _)| before)
}
