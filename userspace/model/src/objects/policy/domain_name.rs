//! An entry of `domainNames`.

use std::fmt;
use std::str::FromStr;

use fairlead_abi::WireName;

const MAX_LABEL: usize = 63;
const MAX_LENGTH: usize = 253;

/// `a.io` matches itself alone. `*.a.io` matches one or more whole labels before `a.io`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DomainName {
    /// In lower case, without `*.` or a final dot.
    name: Box<str>,
    pub is_wildcard: bool,
}

impl FromStr for DomainName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let below = text.trim().strip_prefix("*.");
        let name = below.unwrap_or(text.trim());
        let name = name.strip_suffix('.').unwrap_or(name);
        // The CRD's pattern has the range `A-z`, which holds these marks.
        let is_allowed = |it: u8| it.is_ascii_alphanumeric() || b"-_[\\]^`".contains(&it);
        let is_label = |it: &str| (1..=MAX_LABEL).contains(&it.len()) && it.bytes().all(is_allowed);
        if name.len() > MAX_LENGTH || !name.split('.').all(is_label) {
            return Err(format!(
                "{text:.300} is not a domain name such as example.com or *.example.com"
            ));
        }
        Ok(Self {
            name: name.to_ascii_lowercase().into(),
            is_wildcard: below.is_some(),
        })
    }
}

impl fmt::Display for DomainName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}",
            if self.is_wildcard { "*." } else { "" },
            self.name
        )
    }
}

impl DomainName {
    /// Whether this matches every name that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let before = other.name.strip_suffix(&*self.name);
        self == other || (self.is_wildcard && before.is_some_and(|it| it.ends_with('.')))
    }

    /// Without the wildcard.
    pub fn wire(&self) -> WireName {
        let mut wire = WireName([0; 256]);
        let labels = self.name.split('.');
        let bytes = labels.flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
        (wire.0.iter_mut().zip(bytes)).for_each(|(to, byte)| *to = byte);
        wire
    }

    pub fn from_wire(wire: &WireName, is_wildcard: bool) -> Option<Self> {
        let name = Vec::from_iter(wire.labels()).join(&b'.');
        let exact: Self = str::from_utf8(&name).ok()?.parse().ok()?;
        Some(Self {
            is_wildcard,
            ..exact
        })
    }
}

#[test]
fn a_wildcard_matches_whole_labels_below_it() {
    let name = |text: &str| text.parse::<DomainName>().unwrap();
    assert_eq!(name("*.Github.COM.").to_string(), "*.github.com");
    let covered = [
        "b.a.io", "c.b.a.io", "*.a.io", "*.b.a.io", "a.io", "xa.io", "*.io",
    ]
    .map(|it| name("*.a.io").covers(&name(it)));
    assert_eq!(covered, [true, true, true, true, false, false, false]);
    assert!(!name("a.io").covers(&name("*.a.io")) && !name("a.io").covers(&name("b.a.io")));
    let longest = &"a.".repeat(127);
    assert_eq!(
        DomainName::from_wire(&name(longest).wire(), false),
        Some(name(longest))
    );
    for bad in [
        "",
        "*",
        "a..io",
        "a.*.io",
        "https://a.io",
        "a.io:443",
        "ä.io",
        &"a.".repeat(128),
    ] {
        assert!(bad.parse::<DomainName>().is_err(), "{bad}");
    }
}
