//! Labels, and the selectors that match them.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde_json::Value;

use super::intern::{Interned, Pool};
use super::wire::List;

/// Every namespace has this label, with its name as the value.
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyValue {
    key: Box<str>,
    value: Box<str>,
}

pub type Label = Interned<KeyValue>;

fn label(key: Box<str>, value: Box<str>) -> Label {
    static LABELS: Pool<KeyValue> = Pool::new();
    LABELS.intern(KeyValue { key, value })
}

type WireLabels = BTreeMap<Box<str>, Value>;

/// In a file `version: 1` is a number. Refusing the pod for it would leave it without labels.
fn text(value: Value) -> Box<str> {
    match value {
        Value::String(text) => text.into(),
        Value::Null => Box::default(),
        other => other.to_string().into(),
    }
}

/// An object's labels, in the order of their keys.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "WireLabels")]
pub struct LabelSet(Box<[Label]>);

impl From<WireLabels> for LabelSet {
    fn from(wire: WireLabels) -> Self {
        let labels = wire.into_iter();
        Self(Box::from_iter(
            labels.map(|(key, value)| label(key, text(value))),
        ))
    }
}

impl<'a> FromIterator<(&'a str, &'a str)> for LabelSet {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a str)>>(pairs: I) -> Self {
        let wire = pairs
            .into_iter()
            .map(|(key, value)| (key.into(), value.into()));
        WireLabels::from_iter(wire).into()
    }
}

/// As `kubectl` shows labels, with control characters escaped.
impl fmt::Display for LabelSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = Vec::from_iter(self.pairs().map(|(key, value)| format!("{key}={value}")));
        write!(f, "{}", pairs.join(",").escape_debug())
    }
}

impl LabelSet {
    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|label| (&*label.key, &*label.value))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let found = self.0.binary_search_by(|label| (*label.key).cmp(key));
        found.ok().map(|index| &*self.0[index].value)
    }

    pub fn labels(&self) -> &[Label] {
        &self.0
    }

    pub(super) fn with(&self, key: &str, value: &str) -> Self {
        let others = self.0.iter().filter(|label| *label.key != *key).cloned();
        let mut labels: Box<[_]> = others.chain([label(key.into(), value.into())]).collect();
        labels.sort_unstable();
        Self(labels)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Requirement {
    /// Never empty, and all of one key.
    AnyOf(Box<[Label]>),
    NoneOf(Box<[Label]>),
    Has(Box<str>),
    Lacks(Box<str>),
}

/// The default matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "WireSelector")]
pub struct Selector(Box<[Requirement]>);

impl Selector {
    pub fn of_namespace(name: &str) -> Self {
        let label = label(NAMESPACE_NAME.into(), name.into());
        Self([Requirement::AnyOf([label].into())].into())
    }

    pub fn is_everything(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, set: &LabelSet) -> bool {
        let has_any = |labels: &[Label]| labels.iter().any(|label| set.0.contains(label));
        self.0.iter().all(|requirement| match requirement {
            Requirement::AnyOf(labels) => has_any(labels),
            Requirement::NoneOf(labels) => !has_any(labels),
            Requirement::Has(key) => set.get(key).is_some(),
            Requirement::Lacks(key) => set.get(key).is_none(),
        })
    }

    /// Labels to index this selector by: every match has exactly one of them. None if it requires
    /// no label value.
    pub fn index_labels(&self) -> Option<&[Label]> {
        self.0.iter().find_map(|requirement| match requirement {
            Requirement::AnyOf(labels) => Some(&**labels),
            _ => None,
        })
    }
}

/// As `kubectl` writes selectors, with control characters escaped.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let choice = |labels: &[Label], single: &str, several: &str| {
            let key = labels.first().map_or("", |label| &label.key);
            match Vec::from_iter(labels.iter().map(|label| &*label.value))[..] {
                [value] => format!("{key}{single}{value}"),
                ref values => format!("{key} {several} ({})", values.join(",")),
            }
        };
        let parts = self.0.iter().map(|requirement| match requirement {
            Requirement::AnyOf(labels) => choice(labels, "=", "in"),
            Requirement::NoneOf(labels) => choice(labels, "!=", "notin"),
            Requirement::Has(key) => key.to_string(),
            Requirement::Lacks(key) => format!("!{key}"),
        });
        write!(f, "{}", Vec::from_iter(parts).join(",").escape_debug())
    }
}

/// A misspelt field would otherwise select everything.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct WireSelector {
    match_labels: Option<WireLabels>,
    match_expressions: List<Expression>,
}

#[derive(Deserialize)]
struct Expression {
    key: Box<str>,
    operator: Operator,
    values: List<Box<str>>,
}

#[derive(Debug, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl TryFrom<WireSelector> for Selector {
    type Error = String;

    fn try_from(wire: WireSelector) -> Result<Self, String> {
        let LabelSet(equal) = wire.match_labels.unwrap_or_default().into();
        let equal = equal.into_iter();
        let mut all = Vec::from_iter(equal.map(|label| Requirement::AnyOf([label].into())));
        for expression in wire.match_expressions.into_iter().flatten() {
            let (key, values) = (expression.key, expression.values.into_iter().flatten());
            let mut labels = Vec::from_iter(values.map(|value| label(key.clone(), value)));
            labels.sort_unstable();
            labels.dedup();
            all.push(match (expression.operator, labels.len()) {
                (Operator::In, 1..) => Requirement::AnyOf(labels.into()),
                (Operator::NotIn, 1..) => Requirement::NoneOf(labels.into()),
                (Operator::Exists, 0) => Requirement::Has(key),
                (Operator::DoesNotExist, 0) => Requirement::Lacks(key),
                (operator, count) => return Err(format!("{operator:?} with {count} values")),
            });
        }
        all.sort_unstable();
        Ok(Self(all.into()))
    }
}
