//! `flows -o html`, in a real browser.

use std::sync::Arc;

use fairlead_lab::browser::Browser;
use fairlead_lab::simulated_agents::SimulatedAgents;
use serde_json::{Value, json};

const HOSTILE: &str = "</script><img src=x onerror=\"document.title='run'\">";
const BOXES: &str = "[...document.querySelectorAll('.box')]";

fn record(source: &str, destination: &str, port: u16, reason: Option<&str>) -> Value {
    let peer = |text: &str| match text.split_once('/') {
        Some((namespace, name)) => {
            json!({"namespace": namespace, "workload": format!("deployment/{name}"), "pods": [format!("{name}-7c9d-x2k4p")]})
        }
        None => json!({"address": text}),
    };
    json!({"record": {
        "source": peer(source), "destination": peer(destination), "port": port,
        "protocol": if port == 53 { "UDP" } else { "TCP" },
        "verdict": if reason.is_some() { "drop" } else { "forward" }, "reason": reason,
        "audited": false, "connections": 17 + usize::from(port) % 400, "open": 0, "lastSeen": 1_798_700_000,
        "isFirst": true, "isDelivered": true, "isFromNode": false,
    }})
}

fn shop() -> Vec<Value> {
    let forwarded = [
        ("198.51.100.7", "edge/gateway", 443),
        ("edge/gateway", "shop/web", 8080),
        ("shop/web", "shop/cart", 8080),
        ("shop/web", "shop/catalog", 8080),
        ("shop/web", "shop/checkout", 8080),
        ("shop/cart", "shop/redis", 6379),
        ("shop/catalog", "shop/postgres", 5432),
        ("shop/checkout", "shop/postgres", 5432),
        ("shop/checkout", "203.0.113.20", 443),
        ("jobs/reports", "shop/catalog", 8080),
    ];
    let mut records = Vec::from(forwarded.map(|(from, to, port)| record(from, to, port, None)));
    records.push(record(
        "jobs/reports",
        "shop/postgres",
        5432,
        Some("ingress_policy"),
    ));
    records
}

fn open(records: Vec<Value>) -> Browser {
    let coverage = json!({"coverage": {"node": "node0", "seconds": 86_400, "connections": 2841}});
    let lines = [json!("listening")]
        .into_iter()
        .chain(records)
        .chain([coverage, json!("done")]);
    let answer = String::from_iter(lines.map(|it| format!("{it}\n")));
    let agents = SimulatedAgents::start(1, Arc::new(move |_, _| Some(answer.clone()))).unwrap();
    let page = tempfile::Builder::new().suffix(".html").tempfile().unwrap();
    assert!(
        agents
            .plugin("flows -o html")
            .stdout(page.reopen().unwrap())
            .status()
            .unwrap()
            .success()
    );
    Browser::open(page.path(), [1620, 440])
}

fn choose(browser: &mut Browser, namespace: &str) {
    let select = "document.getElementById('namespace')";
    browser.evaluate(&format!(
        "{select}.value = '{namespace}'; {select}.dispatchEvent(new Event('input'))"
    ));
}

/// No two boxes overlap, and each label is of full size and inside its box.
#[track_caller]
fn assert_readable(browser: &mut Browser, boxes: usize) {
    let faults = browser.evaluate(&format!(
        "{{ const all = {BOXES}.map((it) => ['rect', 'text'].map((tag) => it.querySelector(tag).getBoundingClientRect()));
            const meet = (a, b) => a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
            [all.length, all.filter(([box, text]) => text.height < 12 || text.right > box.right || all.some(([it]) => meet(box, it))).length] }}"
    ));
    assert_eq!(faults, json!([boxes, 0]));
}

#[test]
fn the_map_is_readable_and_names_stay_text() {
    let mut records = shop();
    records.push(record(&format!("shop/{HOSTILE}"), "shop/web", 80, None));
    for number in 1..200 {
        let name = |number: usize| format!("large/a-workload-with-a-rather-long-name-{number}");
        records.extend(
            [number / 3, number / 7].map(|caller| record(&name(caller), &name(number), 80, None)),
        );
        records.push(record(&name(number), "kube-system/coredns", 53, None));
    }
    let mut browser = open(records);
    let details = |browser: &mut Browser| {
        browser
            .evaluate("document.getElementById('details').innerText")
            .to_string()
    };
    // Five namespaces and two addresses.
    assert_readable(&mut browser, 7);
    browser.click("[data-id='namespace large'] rect");
    browser.click("#open");
    assert_readable(&mut browser, 201);

    choose(&mut browser, "shop");
    assert_readable(&mut browser, 10);
    let dashes = "[...document.querySelectorAll('.edge')].filter((it) => getComputedStyle(it).strokeDasharray != 'none')";
    let marked = browser.evaluate(&format!("{dashes}.map((it) => it.dataset.id)"));
    assert_eq!(
        marked,
        json!(["jobs/deployment/reports → shop/deployment/postgres denied"])
    );
    browser.click("[data-id='shop/deployment/postgres'] rect");
    let shown = details(&mut browser);
    assert!(
        shown.contains("5432/TCP drop ingress_policy") && shown.contains("reports-7c9d-x2k4p"),
        "{shown}"
    );
    browser.click("[data-id*='onerror'].box rect");
    assert!(details(&mut browser).contains("</script><img src=x"));
    assert_eq!(
        browser.evaluate("[document.title, document.images.length]"),
        json!(["Fairlead flows", 0])
    );
    browser.click("#denied");
    assert_readable(&mut browser, 2);

    let count = |method: &str| {
        browser
            .events
            .iter()
            .filter(|it| it["method"] == method)
            .count()
    };
    assert_eq!(
        [
            count("Network.requestWillBeSent"),
            count("Runtime.exceptionThrown")
        ],
        [1, 0]
    );
    // How the README's picture is made.
    if let Some(path) = std::env::var_os("FAIRLEAD_SCREENSHOT") {
        let mut browser = open(shop());
        browser.click("[data-id='shop/deployment/postgres'] rect");
        browser.evaluate("document.getElementById('map').classList.remove('focused')");
        std::fs::write(path, browser.screenshot()).unwrap();
    }
}
