//! From a file's bytes to the text of each document.

use std::borrow::Cow;

use serde::de::IgnoredAny;

/// Decodes UTF-8, or UTF-16 with a byte-order mark as PowerShell's `>` writes it, to text with
/// `\n` line endings. Invalid bytes, which are mostly Latin-1 in comments, become U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if !text.contains(['\r', '\u{feff}']) {
        return text;
    }
    // Files joined with `cat` have a byte-order mark at the start of each.
    text.replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace('\u{feff}', "")
        .into()
}

/// Each document that holds more than comments, from its first line of content, and that line's
/// number. YAML forbids a marker at the start of a line even inside a string, so none is missed.
pub fn split(text: &str) -> Vec<(usize, &str)> {
    let mut pieces = Vec::new();
    let mut open = None;
    let mut offset = 0;
    for (index, line) in text.split_inclusive('\n').enumerate() {
        let after_marker = (line.strip_prefix("---").or(line.strip_prefix("...")))
            .filter(|rest| rest.chars().next().is_none_or(char::is_whitespace));
        if after_marker.is_some()
            && let Some((number, start)) = open.take()
        {
            split_json(number, &text[start..offset], &mut pieces);
        }
        let content = after_marker.unwrap_or(line);
        let is_blank = matches!(content.trim_start().chars().next(), None | Some('#'));
        if open.is_none() && !is_blank && !line.starts_with("%YAML") {
            open = Some((index + 1, offset + line.len() - content.len()));
        }
        offset += line.len();
    }
    if let Some((number, start)) = open {
        split_json(number, &text[start..], &mut pieces);
    }
    pieces
}

/// JSON objects may follow one another with no marker, as `jq` prints them.
fn split_json<'a>(mut line: usize, mut rest: &'a str, pieces: &mut Vec<(usize, &'a str)>) {
    while rest.trim_start().starts_with('{') {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        let Some(Ok(_)) = values.next() else { break };
        let next = rest[values.byte_offset()..].trim_start();
        if !next.starts_with('{') {
            break;
        }
        let piece = &rest[..rest.len() - next.len()];
        pieces.push((line, piece));
        line += piece.matches('\n').count();
        rest = next;
    }
    pieces.push((line, rest));
}
