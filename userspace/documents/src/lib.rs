//! Parses YAML and JSON files into documents. An error in one document does not affect the others.

#[cfg(test)]
mod tests;
mod text;

use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use serde_saphyr::{NonFiniteFloatPolicy, Spanned};

pub const MAX_DEPTH: usize = 64;
/// Scalars, lists and mappings in one document.
const MAX_NODES: usize = 8_000_000;
/// How many times its own size a document may grow to through aliases.
const MAX_EXPANSION: usize = 16;
/// Reading stops after so many unreadable documents.
const MAX_ERRORS: usize = 100;

/// A document, or an item of a list.
#[derive(Debug)]
pub struct Document {
    pub line: usize,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseError {
    pub line: usize,
    pub message: String,
}

impl Document {
    /// A top-level string field. Empty if it is missing.
    pub fn text(&self, field: &str) -> &str {
        self.value[field].as_str().unwrap_or_default()
    }

    pub fn error(&self, message: impl fmt::Display) -> ParseError {
        ParseError {
            line: self.line,
            message: format!("{:.300}", message.to_string()),
        }
    }
}

/// Passes on each document that is not empty, and the items of lists one by one, so that a
/// large file is never in memory as a tree. Returns what could not be parsed.
pub fn read(bytes: &[u8], mut each: impl FnMut(Document)) -> Vec<ParseError> {
    let text = text::decode(bytes);
    let mut errors = Vec::new();
    for (line, piece) in text::split(&text) {
        if errors.len() == MAX_ERRORS {
            let message = "too many errors: the rest of the file was not read".into();
            errors.push(ParseError { line, message });
            break;
        }
        let mut found = |at: u64, value| {
            each(Document {
                line: line + at.max(1) as usize - 1,
                value,
            })
        };
        let parsed = serde_saphyr::with_deserializer_from_str_with_options(
            piece,
            options(piece.len()),
            |parser| de::Deserializer::deserialize_any(parser, Root(&mut found)),
        );
        if let Err(error) = parsed {
            errors.push(locate(&error, line));
        }
    }
    errors
}

fn options(bytes: usize) -> serde_saphyr::Options {
    let expanded = bytes.saturating_mul(MAX_EXPANSION);
    let mut budget = serde_saphyr::Budget::default();
    budget.max_depth = MAX_DEPTH;
    budget.max_nodes = MAX_NODES;
    budget.max_events = 2 * MAX_NODES;
    budget.max_total_scalar_bytes = expanded.clamp(1 << 10, 128 << 20);
    // One anchor used by every endpoint is ordinary; the bounds on expansion are enough.
    budget.enforce_alias_anchor_ratio = false;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = expanded.min(1_000_000);
    options.emit_comments = false;
    options.with_snippet = false;
    // As kubectl reads them.
    options.legacy_octal_numbers = true;
    options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
    options
}

fn locate(error: &serde_saphyr::Error, first_line: usize) -> ParseError {
    let within = error
        .location()
        .map_or(1, |location| location.line().max(1)) as usize;
    let message = exceeded_limit(error)
        .unwrap_or_else(|| error.render_with_formatter(&serde_saphyr::UserMessageFormatter));
    // The parser counts lines from the start of the document, not of the file.
    let message = message.split(" at line ").next().unwrap_or_default();
    ParseError {
        line: first_line + within - 1,
        message: format!("{message:.300}"),
    }
}

/// Names the limit in the words of the manual, where the parser would name its own counter.
fn exceeded_limit(error: &serde_saphyr::Error) -> Option<String> {
    use serde_saphyr::Error;
    use serde_saphyr::budget::BudgetBreach;
    let too_deep = || format!("the document is nested more than {MAX_DEPTH} deep");
    let too_many = || format!("aliases grow the document to over {MAX_EXPANSION} times its size");
    match error {
        Error::Budget {
            breach: BudgetBreach::Depth { .. },
            ..
        } => Some(too_deep()),
        Error::Budget {
            breach: BudgetBreach::ScalarBytes { .. },
            ..
        }
        | Error::AliasReplayLimitExceeded { .. } => Some(too_many()),
        Error::Budget {
            breach: BudgetBreach::Nodes { .. },
            ..
        } => Some(format!(
            "the document has more than {MAX_NODES} values: split it"
        )),
        Error::AliasError { error, .. } => exceeded_limit(error),
        // The scanner's own limit, which it meets first in a long run of brackets.
        Error::ExternalMessage { msg, .. } if msg.contains("recursion limit") => Some(too_deep()),
        _ => None,
    }
}

/// Takes an object and its line within the document.
type Found<'a> = &'a mut dyn FnMut(u64, Value);

struct Root<'a>(Found<'a>);

impl<'de> Visitor<'de> for Root<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }

    /// A bare array of objects, as `jq .items` prints.
    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<Spanned<Value>>()? {
            self.0(item.referenced.line(), item.value);
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut fields = Map::new();
        let mut kindless = None;
        while let Some(key) = map.next_key::<String>()? {
            if key == "items" {
                kindless = Some(map.next_value_seed(Items(&mut *self.0))?);
            } else {
                fields.insert(key, map.next_value()?);
            }
        }
        let Some(kindless) = kindless else {
            if !fields.is_empty() {
                self.0(1, fields.into());
            }
            return Ok(());
        };
        // The API server leaves the kind out of the items of a `ServiceList` and the like.
        let kind = fields
            .get("kind")
            .and_then(|kind| kind.as_str()?.strip_suffix("List"));
        for (line, mut item) in kindless {
            if let (Some(item), Some(kind)) = (item.as_object_mut(), kind) {
                item.insert("kind".into(), kind.into());
                item.insert(
                    "apiVersion".into(),
                    fields.get("apiVersion").cloned().into(),
                );
            }
            self.0(line, item);
        }
        Ok(())
    }
}

/// Passes on the items that name their kind, and returns the others.
struct Items<'a>(Found<'a>);

impl<'de> DeserializeSeed<'de> for Items<'_> {
    type Value = Vec<(u64, Value)>;

    fn deserialize<D: de::Deserializer<'de>>(self, from: D) -> Result<Self::Value, D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Items<'_> {
    type Value = Vec<(u64, Value)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of objects")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }

    fn visit_none<E>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut kindless = Vec::new();
        while let Some(item) = items.next_element::<Spanned<Value>>()? {
            match item.value.get("kind") {
                Some(_) => self.0(item.referenced.line(), item.value),
                None => kindless.push((item.referenced.line(), item.value)),
            }
        }
        Ok(kindless)
    }
}
