//! `kubectl fairlead` on real kubelets, as a user who is not root and has only the chart's Role.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output, Stdio};

use anyhow::ensure;
use fairlead_lab::cluster::Cluster;
use fairlead_lab::{Family, Host, deadline, programs};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::load::ask;
use super::{AGENTS, names, web};

const DENY_ALL: &str =
    "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed},
    spec: {podSelector: {matchLabels: {app: web}}}}";

struct Users<'a> {
    cluster: &'a Cluster,
    /// The programs and the kubeconfigs, where any user can read them.
    home: TempDir,
}

impl<'a> Users<'a> {
    fn new(cluster: &'a Cluster) -> Self {
        let home = TempDir::new().unwrap();
        fs::set_permissions(&home, fs::Permissions::from_mode(0o777)).unwrap();
        fs::copy(
            programs::product("kubectl-fairlead"),
            home.path().join("kubectl-fairlead"),
        )
        .unwrap();
        fs::copy(programs::tool("kubectl"), home.path().join("kubectl")).unwrap();
        cluster.kubectl("create rolebinding viewer -n kube-system --role=fairlead-viewer --serviceaccount=default:viewer");
        cluster.kubectl("create role lister -n kube-system --verb=list --resource=pods");
        cluster.kubectl("create rolebinding lister -n kube-system --role=lister --serviceaccount=default:lister");
        let admin: Value =
            serde_json::from_str(&cluster.kubectl("config view --flatten -o json")).unwrap();
        fs::write(home.path().join("admin"), admin.to_string()).unwrap();
        for user in ["viewer", "lister", "nobody"] {
            cluster.kubectl(&format!("create serviceaccount {user}"));
            let mut config = admin.clone();
            config["users"][0]["user"] =
                json!({"token": cluster.kubectl(&format!("create token {user}")).trim()});
            fs::write(home.path().join(user), config.to_string()).unwrap();
        }
        Self { cluster, home }
    }

    fn kubectl(&self, user: &str, words: &str) -> Command {
        let mut command = self.cluster.router().command("/usr/bin/setpriv");
        command.args([
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "--pdeathsig=KILL",
        ]);
        // Entering the host's mount namespace resets the working directory.
        command.args(["/usr/bin/env", "-C"]).arg(self.home.path());
        command.args([
            "/usr/bin/timeout",
            "--foreground",
            &(10 * deadline()).as_secs().to_string(),
        ]);
        command.arg("kubectl").args(words.split(' '));
        command
            .env_clear()
            .envs(["PATH", "HOME"].map(|name| (name, self.home.path())))
            .env("KUBECONFIG", user);
        command
    }

    /// The exit status, and all that it printed.
    fn run(&self, user: &str, words: &str) -> (i32, String) {
        let Output {
            status,
            stdout,
            stderr,
        } = self.kubectl(user, words).output().unwrap();
        let text = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
        println!("$ kubectl {words}\n{text:.6000}");
        (status.code().unwrap_or(-1), text)
    }

    #[track_caller]
    fn json(&self, words: &str) -> Value {
        let output = self
            .kubectl(
                "viewer",
                &format!("fairlead {words} --request-timeout 60s -o json"),
            )
            .output()
            .unwrap();
        assert!(output.status.success(), "{words}: {output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    #[track_caller]
    fn expect(&self, user: &str, words: &str, status: i32, text: &str) {
        let (code, said) = self.run(user, words);
        assert!(
            code == status && said.contains(text),
            "{words} ended with {code}: {said}"
        );
    }
}

pub fn check(cluster: &Cluster, client: &Host) {
    let users = &Users::new(cluster);
    status_doctor_and_bugreport_cover_each_node(users);
    the_role_confines_exec(users);
    explain_crosses_nodes(users);
    monitor_and_flows_show_each_connection_once(users, client);
    policy_is_tried_and_suggested(users, client);
    connectivity_leaves_nothing_behind(users);
}

fn status_doctor_and_bugreport_cover_each_node(users: &Users) {
    users
        .cluster
        .apply("{apiVersion: v1, kind: Node, metadata: {name: windows}}");
    let states = users
        .cluster
        .wait_for("the agents to know the third node", || {
            let nodes = users.json("status")["nodes"].as_array().unwrap().clone();
            ensure!(nodes.len() == 3, "{nodes:?}");
            Ok(Vec::from_iter(nodes.iter().map(|it| it["state"].clone())))
        });
    assert_eq!(states, ["ready", "ready", "no-agent"]);
    users.cluster.kubectl("delete node windows");
    users.expect(
        "nobody",
        "fairlead status",
        1,
        r#"cannot list resource "pods""#,
    );
    users.expect("lister", "fairlead status", 1, r#"resource "pods/exec""#);
    let (_, findings) = users.run("viewer", "fairlead doctor -o json");
    assert_eq!(
        findings.matches(r#""check": "kernel""#).count(),
        2,
        "{findings}"
    );
    users.expect(
        "viewer",
        "fairlead bugreport --file report.tar",
        0,
        "wrote report.tar",
    );
    let listing = users.cluster.router().run(&format!(
        "tar -tf {}/report.tar",
        users.home.path().display()
    ));
    assert!(
        listing.contains("/node1/status.json") && listing.contains("/node2/maps/locals.txt"),
        "{listing}"
    );
}

fn the_role_confines_exec(users: &Users) {
    let agent = names(&users.cluster.pods("kube-system", AGENTS))
        .pop_first()
        .unwrap();
    let exec = |pod: &str, command: &str| format!("exec -n kube-system {pod} -- {command}");
    users.expect(
        "viewer",
        &exec(&agent, "fairlead policy list"),
        0,
        "NAMESPACE",
    );
    users.expect(
        "viewer",
        &exec("coredns", "fairlead status"),
        1,
        "only in Fairlead's agents",
    );
    for command in [
        "fairlead cleanup",
        "fairlead-cni pause",
        "fairlead log-level 9",
        "fairlead probe connect 10.96.0.1:443",
        "fairlead doctor --kubeconfig /dev/stdin",
        "fairlead bugreport --file /etc/cni/net.d/00.conf",
        "fairlead policy test -f /var/run/secrets/kubernetes.io/serviceaccount/token",
        "fairlead status --state-dir=/etc",
    ] {
        users.expect(
            "viewer",
            &exec(&agent, command),
            1,
            "only the fairlead commands that change nothing",
        );
    }
    fs::write(
        users.home.path().join("request"),
        r#"{"logLevel":{"verbosity":9}}"#,
    )
    .unwrap();
    let mut relay = users.kubectl(
        "viewer",
        &format!("exec -i -n kube-system {agent} -- fairlead query"),
    );
    let answer = relay
        .stdin(fs::File::open(users.home.path().join("request")).unwrap())
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&answer.stdout).contains("would change the node"),
        "{answer:?}"
    );
    users.expect("admin", &exec(&agent, "fairlead log-level"), 0, "0");
}

fn explain_crosses_nodes(users: &Users) {
    let explanation =
        users.json("explain --from pod/default/client --to svc/default/web:80 --family ipv6");
    let paths = explanation["paths"].as_array().unwrap();
    assert!(
        explanation["verdict"] == "forward" && paths.iter().all(|it| it["listening"] == true),
        "{explanation:#}"
    );
    let later = BTreeSet::from_iter(paths.iter().map(|it| it["hops"][0]["node"].as_str()));
    assert_eq!(later, [None, Some("node2")].into());
    users.expect(
        "viewer",
        "fairlead explain --from node --node node1 --to pod/kube-system/coredns:54",
        0,
        "(not_listening)",
    );
}

fn monitor_and_flows_show_each_connection_once(users: &Users, client: &Host) {
    const CONNECTIONS: usize = 12;
    let total = || {
        let flows = users.json("flows --pod client --service web --port 80");
        let row = &flows[0];
        assert_eq!(
            [&row["source"]["workload"], &row["destination"]["workload"]],
            ["pod/client", "deployment/web"]
        );
        assert_eq!(flows.as_array().unwrap().len(), 1, "{flows:#}");
        row["connections"].as_u64().unwrap() as usize
    };
    let before = total();
    let words = format!(
        "fairlead monitor --pod client --port 8080 --service web -o json --count {CONNECTIONS}"
    );
    let mut monitor = users
        .kubectl("viewer", &words)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let greeting = BufReader::new(monitor.stderr.take().unwrap())
        .lines()
        .next();
    assert!(greeting.unwrap().unwrap().starts_with("listening"));
    for family in Family::BOTH.into_iter().cycle().take(CONNECTIONS) {
        ask((client, web(family, 80))).unwrap();
    }
    let events = String::from_utf8(monitor.wait_with_output().unwrap().stdout).unwrap();
    let sources = BTreeSet::from_iter(events.lines().map(|line| {
        let event: Value = serde_json::from_str(line).unwrap();
        assert_eq!(
            event["nodes"].as_array().unwrap().last(),
            Some(&event["backend"]["node"]),
            "{event}"
        );
        event["source"].to_string()
    }));
    assert_eq!(sources.len(), CONNECTIONS, "{events}");
    assert_eq!(total(), before + CONNECTIONS);
    for node in users.cluster.nodes() {
        users
            .cluster
            .wait_for("the monitor's process to end with its client", || {
                let found = node.run("ps -e -o args=");
                ensure!(
                    !found.lines().any(|line| line == "fairlead query"),
                    "it still runs"
                );
                Ok(())
            });
    }
}

fn policy_is_tried_and_suggested(users: &Users, client: &Host) {
    let cluster = users.cluster;
    fs::write(users.home.path().join("closed.yaml"), DENY_ALL).unwrap();
    users.expect(
        "viewer",
        "fairlead policy test -f closed.yaml",
        3,
        "isolated by NetworkPolicy default/closed",
    );
    let suggested = users
        .kubectl("viewer", "fairlead policy suggest -n default")
        .output()
        .unwrap()
        .stdout;
    println!("{}", String::from_utf8_lossy(&suggested));
    fs::write(users.home.path().join("suggested.yaml"), suggested).unwrap();
    users.expect(
        "viewer",
        "fairlead policy test -f suggested.yaml",
        0,
        "No recorded connection would change",
    );
    users.expect(
        "admin",
        "apply -f suggested.yaml",
        0,
        "recorded-web created",
    );
    // Nothing has used the echo port yet.
    cluster.wait_for("both nodes to enforce it", || {
        for node in ["node1", "node2"] {
            let explanation = users.json(&format!(
                "explain --node {node} --from 198.51.100.99 --to 10.96.0.80:7"
            ));
            ensure!(
                explanation["paths"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter(|it| it["verdict"] == "forward")
                    .count()
                    < 2
            );
        }
        ensure!(
            users.json("explain --from pod/default/client --to svc/default/web:7")["verdict"]
                == "drop"
        );
        Ok(())
    });
    client.assert_outcome(
        fairlead_lab::Protocol::Tcp,
        web(Family::V4, 7),
        &fairlead_lab::Outcome::Silent,
    );
    assert!(
        cluster
            .exec("client", "wget -qO- http://web/")
            .starts_with("web-")
    );
    for route in super::routes_to_web(cluster, client) {
        (0..4).for_each(|_| drop(ask(route).unwrap()));
    }
    users.expect("admin", "delete -f suggested.yaml", 0, "deleted");
}

fn connectivity_leaves_nothing_behind(users: &Users) {
    let cluster = users.cluster;
    let left = || {
        cluster
            .kubectl("get namespaces -o name")
            .matches("fairlead-connectivity")
            .count()
    };
    users.expect(
        "viewer",
        "fairlead connectivity",
        1,
        r#"cannot create resource "namespaces""#,
    );

    let mut run = users
        .kubectl("admin", "fairlead connectivity")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(run.stderr.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().starts_with("starting pods") && left() == 1);
    kill(Pid::from_raw(run.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(lines.last().unwrap().unwrap(), "error: interrupted");
    assert_eq!((run.wait().unwrap().code(), left()), (Some(1), 0));

    // The first server answers, and the second is a port of the Service that does not exist.
    let (open, closed) = (
        cluster.outside().address(Family::V4, 9000),
        web(Family::V6, 81),
    );
    let _server = cluster.outside().serve(open.port());
    let (status, text) = users.run(
        "admin",
        &format!("fairlead connectivity --egress {open} --egress {closed}"),
    );
    assert!(
        status == 1 && text.contains("22 of 23 checks passed") && text.contains("(no_such_port)"),
        "{text}"
    );
    assert_eq!(left(), 0);
}
