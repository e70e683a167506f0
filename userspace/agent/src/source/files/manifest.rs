//! The objects of one file.

use std::collections::{BTreeMap, BTreeSet};

use fairlead_documents::{self as documents, Document, ParseError};
use fairlead_model::objects::{Kind, Object, ObjectKey};
use serde_json::Value;
use serde_path_to_error::{Deserializer, Track};

pub type Identity = (Kind, ObjectKey);

/// Each document's error costs memory and a log line.
const MAX_ERRORS: usize = 200;

#[derive(Debug, Default)]
pub struct Manifest {
    pub objects: BTreeMap<Identity, Object>,
    pub errors: Vec<ParseError>,
}

impl Manifest {
    /// Reads a new version of a file. An object whose document is invalid keeps its `previous` value.
    pub fn parse(bytes: &[u8], previous: &Self) -> Self {
        let mut manifest = Self::default();
        // A document with no readable name could be any of the objects that seem to be gone.
        let mut keep_all = false;
        let mut invalid = BTreeSet::new();
        let unparsed = documents::read(bytes, |document| {
            let outcome = match identify(&document.value) {
                Ok(Some(identity)) => manifest
                    .add(&identity, &document, previous)
                    .inspect_err(|_| _ = invalid.insert(identity)),
                Ok(None) => Ok(()),
                Err(message) => {
                    keep_all = true;
                    Err(message)
                }
            };
            if let Err(message) = outcome
                && manifest.errors.len() < MAX_ERRORS
            {
                manifest.errors.push(document.error(message));
            }
        });
        keep_all |= !unparsed.is_empty();
        for (identity, object) in &previous.objects {
            if keep_all || invalid.contains(identity) {
                manifest
                    .objects
                    .entry(identity.clone())
                    .or_insert_with(|| object.clone());
            }
        }
        manifest.errors.extend(unparsed);
        manifest.errors.sort_by_key(|error| error.line);
        manifest
    }

    fn add(&mut self, id: &Identity, document: &Document, previous: &Self) -> Result<(), String> {
        let (kind, key) = id;
        let new = decode(id, &document.value)?;
        // An unchanged object goes on sharing its memory with the reconcile loop.
        let unchanged = previous.objects.get(id).filter(|old| **old == new);
        let object = unchanged.cloned().unwrap_or(new);
        match self.objects.insert(id.clone(), object) {
            Some(_) => Err(format!("{kind} {key} is defined again; this one counts")),
            None => Ok(()),
        }
    }
}

/// None for a kind that Fairlead does not read.
pub fn decode_object(value: &Value) -> Result<Option<Object>, String> {
    identify(value)?.map(|id| decode(&id, value)).transpose()
}

fn decode((kind, key): &Identity, value: &Value) -> Result<Object, String> {
    let mut track = Track::new();
    let decoded = Object::decode(*kind, Deserializer::new(value, &mut track));
    decoded.map_err(|error| match track.path() {
        path if path.iter().len() == 0 => format!("{kind} {key}: {error}"),
        path => format!("{kind} {key}: {path}: {error}"),
    })
}

fn identify(value: &Value) -> Result<Option<Identity>, String> {
    let [version, name] = ["apiVersion", "kind"].map(|it| value[it].as_str().unwrap_or_default());
    if version.is_empty() || name.is_empty() {
        return Err("this is no Kubernetes object: it needs apiVersion and kind".into());
    }
    // Skipping a mistyped kind as an unknown one would silently delete the object.
    for (text, signs) in [(name, "-"), (version, "-./")] {
        if !text
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || signs.contains(it))
        {
            return Err(format!(
                "{text:?} has a character that no apiVersion or kind has"
            ));
        }
    }
    let Some(kind) = Kind::of(version, name) else {
        // Other groups have kinds of these names too, but in the core group it is a typo.
        let group = version.split_once('/').map_or("", |(group, _)| group);
        let meant = Kind::ALL.iter().find(|kind| {
            kind.name().eq_ignore_ascii_case(name) && (group.is_empty() || group == kind.group())
        });
        return meant.map_or(Ok(None), |kind| {
            let version = kind.api_version();
            Err(format!("write apiVersion: {version} and kind: {kind}"))
        });
    };
    let field = |name: &str| value["metadata"][name].as_str().filter(|it| !it.is_empty());
    let name = field("name").ok_or(format!("this {kind} needs a string as metadata.name"))?;
    let key = match kind.is_namespaced() {
        true => ObjectKey::new(field("namespace").unwrap_or("default"), name),
        false => ObjectKey::cluster_scoped(name.into()),
    };
    Ok(Some((kind, key)))
}
