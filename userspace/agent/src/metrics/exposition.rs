//! Prometheus's text format 0.0.4, as kube-proxy writes it.
//!
//! `prometheus-client` writes only OpenMetrics, where the bucket `le="1"` is `le="1.0"`: to
//! Prometheus 2 that is another series, and queries written for kube-proxy would miss it.

use std::fmt::{Display, Write};
use std::time::Duration;

pub type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Clone, Debug)]
pub struct Histogram {
    /// Each upper bound, and how many observations were at most that.
    buckets: Vec<(f64, u64)>,
    sum: f64,
    count: u64,
}

impl Histogram {
    pub fn new(bounds: impl Iterator<Item = f64>) -> Self {
        Self {
            buckets: bounds.map(|bound| (bound, 0)).collect(),
            sum: 0.0,
            count: 0,
        }
    }

    pub fn observe(&mut self, duration: Duration) {
        let seconds = duration.as_secs_f64();
        self.sum += seconds;
        self.count += 1;
        for (bound, count) in &mut self.buckets {
            *count += u64::from(seconds <= *bound);
        }
    }
}

#[derive(Debug, Default)]
pub struct Page(pub String);

/// A metric whose heading is written, and whose samples follow.
pub struct Metric<'a> {
    text: &'a mut String,
    name: &'a str,
}

impl Page {
    pub fn counter<'a>(&'a mut self, name: &'a str, help: &str) -> Metric<'a> {
        self.begin(name, "counter", help)
    }

    pub fn gauge<'a>(&'a mut self, name: &'a str, help: &str) -> Metric<'a> {
        self.begin(name, "gauge", help)
    }

    pub fn histogram<'a>(&'a mut self, name: &'a str, help: &str) -> Metric<'a> {
        self.begin(name, "histogram", help)
    }

    fn begin<'a>(&'a mut self, name: &'a str, kind: &str, help: &str) -> Metric<'a> {
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
        Metric {
            text: &mut self.0,
            name,
        }
    }
}

impl Metric<'_> {
    pub fn sample(&mut self, labels: Labels, value: impl Display) {
        self.line("", labels, value);
    }

    pub fn distribution(&mut self, labels: Labels, histogram: &Histogram) {
        let finite = histogram
            .buckets
            .iter()
            .map(|(bound, count)| (bound.to_string(), *count));
        for (bound, count) in finite.chain([("+Inf".into(), histogram.count)]) {
            self.line("_bucket", &[labels, &[("le", &bound)]].concat(), count);
        }
        self.line("_sum", labels, histogram.sum);
        self.line("_count", labels, histogram.count);
    }

    fn line(&mut self, suffix: &str, labels: Labels, value: impl Display) {
        let _ = write!(self.text, "{}{suffix}", self.name);
        for (index, (key, text)) in labels.iter().enumerate() {
            let text = text
                .replace('\\', r"\\")
                .replace('"', "\\\"")
                .replace('\n', r"\n");
            let _ = write!(
                self.text,
                "{}{key}=\"{text}\"",
                if index == 0 { '{' } else { ',' }
            );
        }
        let _ = writeln!(
            self.text,
            "{} {value}",
            if labels.is_empty() { "" } else { "}" }
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_cumulative_and_labels_escaped() {
        let mut histogram = Histogram::new([0.5, 1.0].into_iter());
        for millis in [500, 750, 2000] {
            histogram.observe(Duration::from_millis(millis));
        }
        let mut page = Page::default();
        page.histogram("h", "Help.").distribution(&[], &histogram);
        page.gauge("g", "Help.")
            .sample(&[("a", "\"\n\\"), ("b", "c")], 1);
        let expected = r#"# HELP h Help.
# TYPE h histogram
h_bucket{le="0.5"} 1
h_bucket{le="1"} 2
h_bucket{le="+Inf"} 3
h_sum 3.25
h_count 3
# HELP g Help.
# TYPE g gauge
g{a="\"\n\\",b="c"} 1
"#;
        assert_eq!(page.0, expected);
    }
}
