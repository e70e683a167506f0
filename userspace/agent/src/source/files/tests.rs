use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use fairlead_model::objects::Object;
use tempfile::TempDir;

use super::*;
use crate::source::Update;

fn service(name: &str, port: impl std::fmt::Display) -> String {
    format!(
        "---\napiVersion: v1\nkind: Service\nmetadata: {{name: {name}}}\n\
         spec: {{clusterIP: 10.0.0.1, ports: [{{port: {port}}}]}}\n"
    )
}

/// A directory of manifests on a clock of its own.
struct Fixture {
    root: TempDir,
    directory: Directory,
    now: Instant,
}

impl Fixture {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        fs::create_dir(root.path().join("m")).unwrap();
        let directory = Directory::new(&root.path().join("m"), root.path());
        Self {
            root,
            directory,
            now: Instant::now(),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("m").join(name)
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.path(name), text).unwrap();
    }

    fn restart(&mut self) {
        self.directory = Directory::new(&self.path(""), self.root.path());
    }

    /// The updates sent in that time, each as its Services' `name:port`.
    fn pass(&mut self, millis: u64) -> Vec<String> {
        let scans = (0..millis / 50).map(|_| {
            self.now += Duration::from_millis(50);
            self.directory.scan(self.now)
        });
        let describe = |object: &Object| match object {
            Object::Service(it) => format!("{}:{}", it.key.name, it.ports[0].port),
            other => other.kind().to_string(),
        };
        let updates = scans.filter_map(|scan| match scan {
            Scan::Changed(Update::Replace { objects, .. }) => Some(objects),
            _ => None,
        });
        updates
            .map(|objects| objects.iter().map(describe).collect::<Vec<_>>().join(" "))
            .collect()
    }

    fn problems(&self) -> String {
        self.directory
            .problems()
            .join("\n")
            .replace(self.path("").to_str().unwrap(), "")
    }
}

#[test]
fn files_come_change_and_go() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.pass(500), [""]);
    fixture.write(
        "a.yaml",
        service("a", 1) + "---\napiVersion: serving.knative.dev/v1\nkind: Service",
    );
    fixture.write("b.YML", service("b", 2));
    for ignored in [".a.yaml", "a.yaml~", "a.yaml.tmp", "README.md"] {
        fixture.write(ignored, service("ignored", 9));
    }
    assert_eq!(fixture.pass(500), ["a:1 b:2"]);
    // A Service that moves to another file is never absent.
    fs::remove_file(fixture.path("a.yaml")).unwrap();
    fixture.write("c.json", service("a", 3));
    assert_eq!(fixture.pass(2000), ["a:3 b:2"]);
    fixture.write("b.YML", "");
    assert_eq!(fixture.pass(2000), ["a:3"]);
    assert_eq!(fixture.problems(), "");
}

#[test]
fn a_file_is_not_read_while_it_is_open_for_writing() {
    let mut fixture = Fixture::new();
    fixture.write("other.yaml", service("other", 1));
    let mut file = fs::File::create(fixture.path("a.yaml")).unwrap();
    file.write_all(service("a", 1).as_bytes()).unwrap();
    assert_eq!(
        fixture.pass(10_000),
        [""; 0],
        "the first update must be complete"
    );
    assert_eq!(fixture.problems(), "a.yaml is still being written");
    file.write_all(service("b", 1).as_bytes()).unwrap();
    drop(file);
    assert_eq!(fixture.pass(500), ["a:1 b:1 other:1"]);

    let _truncated = fs::File::create(fixture.path("a.yaml")).unwrap();
    fixture.write("other.yaml", service("other", 2));
    assert_eq!(fixture.pass(10_000), ["a:1 b:1 other:2"]);
}

#[test]
fn editors_renames_and_the_kubelets_swaps_are_one_change() {
    let mut fixture = Fixture::new();
    for (directory, port) in [("..1", 1), ("..2", 2)] {
        fs::create_dir(fixture.path(directory)).unwrap();
        fixture.write(&format!("{directory}/a.yaml"), service("a", port));
        fixture.write(&format!("{directory}/b.yaml"), service("b", port));
    }
    symlink("..1", fixture.path("..data")).unwrap();
    symlink("..data/a.yaml", fixture.path("a.yaml")).unwrap();
    symlink("..data/b.yaml", fixture.path("b.yaml")).unwrap();
    assert_eq!(fixture.pass(500), ["a:1 b:1"]);
    symlink("..2", fixture.path("..data_tmp")).unwrap();
    fs::rename(fixture.path("..data_tmp"), fixture.path("..data")).unwrap();
    assert_eq!(fixture.pass(500), ["a:2 b:2"]);

    fs::rename(fixture.path("a.yaml"), fixture.path("a.yaml~")).unwrap();
    assert_eq!(fixture.pass(500), [""; 0]);
    fixture.write("a.yaml", service("a", 3));
    assert_eq!(fixture.pass(2000), ["a:3 b:2"]);
}

#[test]
fn a_bad_document_keeps_its_last_good_state_even_over_a_restart() {
    let mut fixture = Fixture::new();
    fixture.write(
        "f.yaml",
        service("a", 1) + &service("b", 1) + &service("c", 1),
    );
    assert_eq!(fixture.pass(500), ["a:1 b:1 c:1"]);

    fixture.write("f.yaml", service("a", 22) + &service("b", "]"));
    assert_eq!(
        fixture.pass(500),
        ["a:22 b:1 c:1"],
        "the nameless document could be c"
    );
    assert!(
        fixture.problems().starts_with("f.yaml:10: "),
        "{}",
        fixture.problems()
    );
    fixture.restart();
    assert_eq!(fixture.pass(500), ["a:22 b:1 c:1"]);

    fixture.write("f.yaml", service("a", 3) + &service("b", "'80'"));
    assert_eq!(fixture.pass(500), ["a:3 b:1"]);
    assert!(
        fixture
            .problems()
            .starts_with("f.yaml:7: Service default/b: spec.ports[0].port: invalid type")
    );

    fixture.write("f.yaml", service("a", 4));
    assert_eq!(fixture.pass(500), ["a:4"]);
    assert_eq!(fixture.problems(), "");
}

#[test]
fn what_cannot_be_read_is_named_and_deletes_nothing() {
    let mut fixture = Fixture::new();
    fixture.write("a.yaml", service("a", 1));
    assert_eq!(fixture.pass(500), ["a:1"]);
    let file = fs::File::create(fixture.path("a.yaml")).unwrap();
    file.set_len(disk::MAX_FILE_BYTES + 1).unwrap();
    drop(file);
    nix::unistd::mkfifo(&fixture.path("b.yaml"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    fixture.write(
        "c.yaml",
        "kind: Service\n---\napiVersion: v1\nkind: EndpointSlice\n",
    );
    fixture.write("d.yaml", service("a", 2));
    assert_eq!(fixture.pass(500), ["a:2"]);
    let expected = "cannot read a.yaml: it is larger than 64 MiB
cannot read b.yaml: it is not a regular file
c.yaml:1: this is no Kubernetes object: it needs apiVersion and kind
c.yaml:3: write apiVersion: discovery.k8s.io/v1 and kind: EndpointSlice
d.yaml: Service default/a overrides that in a.yaml";
    assert_eq!(fixture.problems(), expected);

    fs::remove_dir_all(fixture.path("")).unwrap();
    assert_eq!(fixture.pass(5000), [""; 0]);
    assert!(fixture.problems().contains("No such file"));
}

#[test]
fn a_mistyped_kind_is_an_error_and_not_a_deletion() {
    let mut fixture = Fixture::new();
    fixture.write("a.yaml", service("a", 1));
    assert_eq!(fixture.pass(500), ["a:1"]);
    for kind in ["Service.", "' Service '", "Ｓervice", "service"] {
        fixture.write("a.yaml", service("a", 22).replace("Service", kind));
        assert_eq!(fixture.pass(500), ["a:1"], "{kind}");
        assert!(fixture.problems().starts_with("a.yaml:2: "), "{kind}");
    }
}

#[test]
fn a_file_deleted_between_two_agents_is_forgotten() {
    let mut fixture = Fixture::new();
    fixture.write("a.yaml", service("a", 1));
    assert_eq!(fixture.pass(500), ["a:1"]);
    fs::remove_file(fixture.path("a.yaml")).unwrap();
    fixture.restart();
    assert_eq!(fixture.pass(500), [""]);
    fixture.write("a.yaml", "[");
    assert_eq!(fixture.pass(500), [""]);
}
