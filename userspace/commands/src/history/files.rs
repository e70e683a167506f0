//! Reads the objects that `kubectl apply -f` would.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fairlead_api::Manifest;
use fairlead_documents::Document;

const MAX_FILE_BYTES: u64 = 64 << 20;
const EXTENSIONS: [&str; 3] = ["json", "yaml", "yml"];

#[derive(Default)]
pub struct Objects {
    /// The policies and Namespaces. Other objects, such as Secrets, never leave this process.
    pub manifests: Vec<Manifest>,
    pub others: usize,
}

impl Objects {
    /// `namespace` is for the NetworkPolicies that name none.
    pub fn read(paths: &[PathBuf], is_recursive: bool, namespace: &str) -> Result<Self> {
        let mut objects = Self::default();
        for path in paths {
            let shown = path.to_string_lossy();
            ensure!(
                !shown.starts_with("http://") && !shown.starts_with("https://"),
                "{shown} is a URL: fetch it with `curl -fsSL`, and pipe it to `-f -`"
            );
            match shown == "-" {
                true => objects.add("standard input", io::stdin().lock(), namespace)?,
                false => objects.add_path(path, is_recursive, namespace)?,
            }
        }
        Ok(objects)
    }

    fn add_path(&mut self, path: &Path, is_recursive: bool, namespace: &str) -> Result<()> {
        let unreadable = || format!("cannot read {}", path.display());
        if !path.is_dir() {
            let file = File::open(path).with_context(unreadable)?;
            return self.add(&path.to_string_lossy(), file, namespace);
        }
        let entries = fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let mut entries = entries.with_context(unreadable)?;
        entries.sort_by_key(fs::DirEntry::path);
        for entry in entries {
            let path = entry.path();
            // A link to a directory is not followed, since it could lead in a circle.
            let is_wanted = match entry.file_type().with_context(unreadable)?.is_dir() {
                true => is_recursive,
                false => {
                    (path.extension()).is_some_and(|it| EXTENSIONS.iter().any(|known| it == *known))
                }
            };
            if is_wanted {
                self.add_path(&path, is_recursive, namespace)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, name: &str, from: impl Read, namespace: &str) -> Result<()> {
        let mut bytes = Vec::new();
        (from.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(
            bytes.len() as u64 <= MAX_FILE_BYTES,
            "{name} is larger than 64 MiB"
        );
        let mut invalid = Vec::new();
        let errors = fairlead_documents::read(&bytes, |document| {
            if document.text("kind").is_empty() || document.text("apiVersion").is_empty() {
                invalid.push(
                    document.error("this is no Kubernetes object: it needs apiVersion and kind"),
                );
            } else {
                self.keep(name, document, namespace);
            }
        });
        if let Some(error) = errors.iter().chain(&invalid).min_by_key(|it| it.line) {
            bail!("{name}:{}: {}", error.line, error.message);
        }
        Ok(())
    }

    fn keep(&mut self, name: &str, document: Document, namespace: &str) {
        let (kind, mut object) = (document.text("kind").to_lowercase(), document.value);
        if kind.trim() != "namespace" && !kind.contains("networkpolic") {
            return self.others += 1;
        }
        if let Some(metadata) = object["metadata"].as_object_mut() {
            // They can hold the whole object again, and a request is limited in size.
            metadata.remove("managedFields");
            let is_named = |it: &serde_json::Value| !it.is_null() && it != "";
            if kind == "networkpolicy" && !metadata.get("namespace").is_some_and(is_named) {
                metadata.insert("namespace".into(), namespace.into());
            }
        }
        let origin = format!("{name}:{}", document.line);
        self.manifests.push(Manifest { origin, object });
    }
}
