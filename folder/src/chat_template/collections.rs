//! Methods of Python's lists and dicts. Those that change one are refused, as in transformers' sandbox.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Error, ErrorKind, Value};

use super::python::{self, invalid};

const CHANGING: [&str; 11] = [
    "append",
    "clear",
    "extend",
    "insert",
    "pop",
    "popitem",
    "remove",
    "reverse",
    "setdefault",
    "sort",
    "update",
];

pub(super) fn call(value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let is_list = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    let is_collection = is_list || value.kind() == ValueKind::Map;
    match name {
        "copy" if is_collection => Ok(value.clone()),
        "count" if is_list => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            Ok(value.try_iter()?.filter(|item| item == wanted).count().into())
        }
        "index" if is_list => {
            let (wanted, start, end): (&Value, _, _) = from_args(arguments)?;
            let items: Vec<_> = value.try_iter()?.collect();
            let found =
                python::span(items.len(), start, end).find(|&index| items[index] == *wanted);
            found.map(Value::from).ok_or_else(|| invalid(format!("{wanted:?} is not in the list")))
        }
        // Of `dict` itself, or of any dict.
        "fromkeys" => {
            let (keys, filler): (&Value, Option<Value>) = from_args(arguments)?;
            let filler = filler.unwrap_or(Value::from(()));
            Ok(Value::from_pairs(keys.try_iter()?.map(|key| (key, filler.clone()))))
        }
        _ if is_collection && CHANGING.contains(&name) => {
            Err(invalid(format!("a template may not change a value, as `{name}` does")))
        }
        _ => Err(ErrorKind::UnknownMethod.into()),
    }
}
