use super::*;

/// Each document as `kind@line`, then each error as `!line`.
fn outline(bytes: impl AsRef<[u8]>) -> String {
    let mut seen = Vec::new();
    let errors = read(bytes.as_ref(), |it| {
        seen.push(format!("{}@{}", it.text("kind"), it.line))
    });
    seen.extend(errors.iter().map(|error| format!("!{}", error.line)));
    seen.join(" ")
}

fn only_error(text: &str) -> String {
    let mut errors = read(text.as_bytes(), drop);
    assert_eq!(errors.len(), 1, "{errors:?}");
    errors.remove(0).message
}

#[test]
fn forms_that_people_write() {
    for (text, expected) in [
        ("", ""),
        ("# nothing\n---\n\n---\nnull\n---\n{}\n...\n", ""),
        (
            "%YAML 1.2\n--- # one\nkind: A\n...\n---\n# two\nkind: B",
            "A@3 B@7",
        ),
        ("kind: A\r\n---\r\nkind: B\r\n", "A@1 B@3"),
        ("kind: A\r---\rkind: B\r", "A@1 B@3"),
        ("\u{feff}kind: A\n\u{feff}---\nkind: B\n", "A@1 B@3"),
        ("  kind: A\n  text: |\n    ---\n    kind: X\n", "A@1"),
        (
            "---\n{\n  kind: \"A\", # KYAML\n  list: [{\n    a: 1,\n  }],\n}\n",
            "A@2",
        ),
        ("--- {kind: A}\n--- {kind: B}\n", "A@1 B@2"),
        (
            "{\n\t\"kind\":\"A\",\"a\":\"\\ud83d\\ude00\\/\"\n}\n{\"kind\":\"B\"}{\"kind\":\"C\"}",
            "A@1 B@4 C@4",
        ),
        ("[\n{\"kind\": \"A\"},\n{\"kind\": \"B\"}\n]", "A@2 B@3"),
        (
            "# c\nitems:\n- kind: A\n  a: 1\n- kind: B\nkind: List\n",
            "A@3 B@5",
        ),
        ("{\"kind\": \"AList\", \"items\": [\n{\"a\": 1}]}", "A@2"),
        ("kind: List\nitems: []\n---\nkind: List\nitems:\n", ""),
        ("base: &base {kind: A}\n<<: *base\n", "A@1"),
        ("kind: A\ndata: {1: a, yes: .inf, mode: 0644}\n", "A@1"),
    ] {
        assert_eq!(outline(text), expected, "{text:?}");
    }
}

#[test]
fn other_encodings() {
    let text = "\u{feff}kind: A\r\n---\r\nkind: B\r\n";
    for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(
            outline(text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()),
            "A@1 B@3"
        );
    }
    assert_eq!(outline(b"# caf\xe9\nkind: A\n"), "A@2");
}

#[test]
fn a_bad_document_is_placed_and_spares_the_others() {
    for bad in [
        "a: 1\nb: c: d",
        "a: 1\na: 2",
        "a: 1\nb: *none",
        "a:\n\tb: 1",
        "#\nwords",
    ] {
        let text = format!("kind: A\n---\n{bad}\n---\nkind: B\n");
        assert_eq!(outline(text), "A@1 B@6 !4", "{bad:?}");
    }
}

#[test]
fn limits_refuse_with_their_name() {
    let nested = |depth| format!("kind: A\na: {}{}", "[".repeat(depth), "]".repeat(depth));
    assert_eq!(outline(nested(MAX_DEPTH - 1)), "A@1");
    for depth in [MAX_DEPTH, 100_000] {
        assert!(
            only_error(&nested(depth)).contains("nested"),
            "{}",
            only_error(&nested(depth))
        );
    }
    let levels = (1..20).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)));
    let laughs = format!("a0: &a0 x\n{}", levels.collect::<String>());
    let echoes = format!("a: &a {}\nb: [{}]", "x".repeat(10_000), "*a,".repeat(1000));
    for text in [laughs, echoes] {
        assert!(
            only_error(&text).contains("aliases"),
            "{}",
            only_error(&text)
        );
    }
    let shared = format!(
        "kind: A\na: &a {{ready: true}}\nb:\n{}",
        "- c: *a\n".repeat(2000)
    );
    assert_eq!(outline(shared), "A@1");
    assert_eq!(
        read("---\n[\n".repeat(1000).as_bytes(), drop).len(),
        MAX_ERRORS + 1
    );
}

#[test]
fn damaged_files_never_panic_and_errors_stay_within_them() {
    let sample =
        "---\nkind: List\nitems:\n- &a {kind: \"é\", b: [1, 'c']}\n- *a\n...\n{\"a\":1}\n{}";
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut bytes = sample.as_bytes().to_vec();
        for _ in 0..random.usize(1..5) {
            let at = random.usize(..bytes.len());
            bytes[at] = *random.choice(b"\0\xff\n\t -:[]{}&*!|>'\"#%").unwrap();
        }
        let lines = bytes.split(|byte| *byte == b'\n').count();
        let errors = read(&bytes, drop);
        assert!(
            errors
                .iter()
                .all(|error| (1..=lines + 1).contains(&error.line)),
            "{bytes:?}"
        );
    }
}
