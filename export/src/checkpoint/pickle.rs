//! Reads a pickle as inert data. A call is recorded as a value and never made, so a file can run nothing.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

/// A place in [`Pickle::values`]. Values refer to each other by place, so cycles and deep nests cost nothing.
pub(super) type Id = usize;

pub(super) enum Value {
    Int(i64),
    Text(String),
    Global(String),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Call {
        function: Id,
        arguments: Id,
    },
    Persistent(Id),
    /// Something that no tensor depends on.
    Opaque,
}

#[derive(Default)]
pub(super) struct Pickle {
    values: Vec<Value>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

/// A state dict of ten thousand tensors needs a twentieth of this.
const MOST_OPERATIONS: usize = 5_000_000;

fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

fn bytes(input: &mut impl Read, count: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(count).read_to_end(&mut bytes)?;
    if bytes.len() as u64 == count { Ok(bytes) } else { Err(invalid("it is cut off")) }
}

fn unsigned(input: &mut impl Read, width: u64) -> io::Result<u64> {
    Ok(bytes(input, width)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

/// Bytes that follow their count, itself `width` bytes long.
fn counted(input: &mut impl Read, width: u64) -> io::Result<Vec<u8>> {
    let count = unsigned(input, width)?;
    bytes(input, count)
}

fn text(input: &mut impl Read, width: u64) -> io::Result<Value> {
    Ok(Value::Text(String::from_utf8_lossy(&counted(input, width)?).into_owned()))
}

fn line(input: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    input.take(1024).read_line(&mut line)?;
    Ok(line.trim_end().to_owned())
}

fn long(little_endian: &[u8]) -> Value {
    let fill = if little_endian.last().is_some_and(|&top| top >= 0x80) { -1 } else { 0 };
    if little_endian.len() > 8 {
        return Value::Opaque;
    }
    Value::Int(little_endian.iter().rev().fold(fill, |number, &byte| number << 8 | i64::from(byte)))
}

impl Pickle {
    /// Reads one pickle of protocol 2 to 5, leaving `input` just after it, and returns it with its top value.
    pub fn read(input: &mut impl BufRead) -> io::Result<(Self, Id)> {
        let mut pickle = Self::default();
        for _ in 0..MOST_OPERATIONS {
            match unsigned(input, 1)? as u8 {
                b'.' => return pickle.pop().map(|top| (pickle, top)),
                operation => {
                    if let Some(value) = pickle.apply(operation, input)? {
                        pickle.stack.push(pickle.values.len());
                        pickle.values.push(value);
                    }
                }
            }
        }
        Err(invalid(format!(
            "its pickle is too long for a state dict: over {MOST_OPERATIONS} operations"
        )))
    }

    pub fn get(&self, id: Id) -> &Value {
        &self.values[id]
    }

    /// Carries out one operation and returns the new value that it pushes, if any.
    fn apply(&mut self, operation: u8, input: &mut impl BufRead) -> io::Result<Option<Value>> {
        let value = match operation {
            b'K' => Value::Int(unsigned(input, 1)? as i64),
            b'M' => Value::Int(unsigned(input, 2)? as i64),
            b'J' => long(&bytes(input, 4)?),
            0x8a => long(&counted(input, 1)?),
            b'N' | 0x88 | 0x89 => Value::Opaque,
            b'G' => bytes(input, 8).map(|_| Value::Opaque)?,
            b'U' | b'C' | 0x8c => text(input, 1)?,
            b'X' | b'T' | b'B' => text(input, 4)?,
            b'c' => Value::Global(format!("{}.{}", line(input)?, line(input)?)),
            0x93 => {
                match self.pop_many(2)?.iter().map(|&id| self.get(id)).collect::<Vec<_>>()[..] {
                    [Value::Text(module), Value::Text(name)]
                        if module.len() + name.len() < 1024 =>
                    {
                        Value::Global(format!("{module}.{name}"))
                    }
                    _ => Value::Opaque,
                }
            }
            b')' | b']' => Value::Sequence(Vec::new()),
            b't' | b'l' => Value::Sequence(self.pop_to_mark()?),
            0x85..=0x87 => Value::Sequence(self.pop_many(usize::from(operation - 0x84))?),
            b'}' => Value::Dict(Vec::new()),
            b'Q' => Value::Persistent(self.pop()?),
            b'R' | 0x81 => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                match self.get(function) {
                    Value::Global(name) if name == "collections.OrderedDict" => {
                        Value::Dict(Vec::new())
                    }
                    _ => Value::Call { function, arguments },
                }
            }
            _ => return self.rearrange(operation, input).map(|()| None),
        };
        Ok(Some(value))
    }

    /// The operations that make no new value.
    fn rearrange(&mut self, operation: u8, input: &mut impl BufRead) -> io::Result<()> {
        match operation {
            0x80 => drop(bytes(input, 1)?),
            0x95 => drop(bytes(input, 8)?),
            b'(' => self.marks.push(self.stack.len()),
            // An object's state, such as a state dict's `_metadata`.
            b'b' => drop(self.pop()?),
            b'q' | b'r' | 0x94 => {
                let key = match operation {
                    b'q' => unsigned(input, 1)?,
                    b'r' => unsigned(input, 4)?,
                    _ => self.memo.len() as u64,
                };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = unsigned(input, if operation == b'h' { 1 } else { 4 })?;
                self.stack.push(
                    *self
                        .memo
                        .get(&key)
                        .ok_or_else(|| invalid("its pickle recalls an unknown value"))?,
                );
            }
            b'a' | b's' | b'e' | b'u' => {
                let added = match operation {
                    b'a' => self.pop_many(1)?,
                    b's' => self.pop_many(2)?,
                    _ => self.pop_to_mark()?,
                };
                let top = self.top()?;
                if let Value::Sequence(items) | Value::Dict(items) = &mut self.values[top] {
                    items.extend(added);
                }
            }
            _ => {
                return Err(invalid(format!(
                    "pickle operation {operation:#04x} does not belong in a state dict"
                )));
            }
        }
        Ok(())
    }

    fn top(&self) -> io::Result<Id> {
        self.stack.last().copied().ok_or_else(Self::underflow)
    }

    fn pop(&mut self) -> io::Result<Id> {
        self.stack.pop().ok_or_else(Self::underflow)
    }

    fn pop_many(&mut self, count: usize) -> io::Result<Vec<Id>> {
        let from = self.stack.len().checked_sub(count).ok_or_else(Self::underflow)?;
        Ok(self.stack.split_off(from))
    }

    fn pop_to_mark(&mut self) -> io::Result<Vec<Id>> {
        let mark = self
            .marks
            .pop()
            .filter(|&mark| mark <= self.stack.len())
            .ok_or_else(Self::underflow)?;
        Ok(self.stack.split_off(mark))
    }

    fn underflow() -> io::Error {
        invalid("its pickle takes a value that is not there")
    }
}
