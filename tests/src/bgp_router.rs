//! Debian's BIRD and FRR in the router's namespace. Both put what they accept in its routing table.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use ipnet::IpNet;
use serde_json::Value;

use crate::{Daemon, Family, Lab, Node, eventually, wait_until};

/// It stops when it is dropped.
pub struct BgpRouter(Vec<Daemon>);

fn command(lab: &Lab, program: &str) -> Command {
    let root = xtask::paths::routers();
    assert!(
        root.exists(),
        "BIRD and FRR are not installed: `cargo xtask test` unpacks them"
    );
    let libraries = root.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
    let paths = std::env::join_paths([libraries.join("frr"), libraries]).unwrap();
    let mut command = lab.router().command(root.join(program));
    command.env("LD_LIBRARY_PATH", paths);
    command
}

fn start(lab: &Lab, name: &str, command: Command) -> Daemon {
    let daemon = Daemon::new(name, lab.directory().join(format!("{name}.log")));
    daemon.start(command);
    daemon
}

impl BgpRouter {
    pub fn bird(lab: &Lab, config: &str) -> Self {
        let [file, socket] = ["bird.conf", "bird.ctl"].map(|name| lab.directory().join(name));
        fs::write(&file, config).unwrap();
        let mut bird = command(lab, "usr/sbin/bird");
        bird.arg("-f").arg("-c").arg(file).arg("-s").arg(socket);
        Self(vec![start(lab, "bird", bird)]).listening(lab)
    }

    pub fn frr(lab: &Lab, config: &str) -> Self {
        let [file, groups] = ["bgpd.conf", "group"].map(|name| lab.directory().join(name));
        fs::write(&file, config).unwrap();
        // FRR has its directories and its group compiled in. The router's mounts are its own.
        fs::write(&groups, "root:x:0:\nfrrvty:x:0:root\n").unwrap();
        let router = lab.router();
        router.run(&format!("mount --bind {} /etc/group", groups.display()));
        router.run("mount -t tmpfs tmpfs /run");
        router.run("mkdir /run/frr");
        router.run("mount -t tmpfs tmpfs /var/tmp");
        let daemon = |name: &str, file: &std::path::Path| {
            let mut command = command(lab, &format!("usr/lib/frr/{name}"));
            command
                .args("-u root -g root -P 0 --log stdout -f".split(' '))
                .arg(file);
            start(lab, name, command)
        };
        let zebra = daemon("zebra", "/dev/null".as_ref());
        wait_until("zebra to listen", || {
            zebra.assert_running();
            router.enter(|| fs::exists("/run/frr/zserv.api").unwrap())
        });
        Self(vec![daemon("bgpd", &file), zebra]).listening(lab)
    }

    fn listening(self, lab: &Lab) -> Self {
        wait_until("the router to listen", || {
            self.0.iter().for_each(Daemon::assert_running);
            !lab.router().run("ss -Hltn sport = 179").is_empty()
        });
        self
    }
}

impl Drop for BgpRouter {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.iter().for_each(|daemon| daemon.print_log(30));
        }
    }
}

impl Lab {
    /// The nodes to which the router's route for exactly this prefix leads.
    pub fn next_hops(&self, prefix: impl Into<IpNet>) -> BTreeSet<&str> {
        let prefix = prefix.into();
        let family = Family::of(prefix.addr());
        let line = format!(
            "ip -json {} route show exact {prefix}",
            family.pick("-4", "-6")
        );
        let routes: Value = serde_json::from_str(&self.router().run(&line)).unwrap();
        let routes = routes.to_string();
        let is_next_hop = |node: &&Node| routes.contains(&format!("\"{}\"", node.ip(family)));
        self.nodes()
            .iter()
            .filter(is_next_hop)
            .map(|it| it.name())
            .collect()
    }

    #[track_caller]
    pub fn wait_for_next_hops(&self, prefix: impl Into<IpNet>, nodes: &[&str]) {
        let prefix = prefix.into();
        eventually(&format!("{prefix} to be routed to {nodes:?}"), || {
            let found = self.next_hops(prefix);
            found
                .iter()
                .eq(nodes)
                .then_some(())
                .ok_or(format!("{found:?}"))
        });
    }
}
