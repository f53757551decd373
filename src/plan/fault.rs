//! An error in a plan file, shown with its line.

use crate::error::Error;
use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use std::ops::Range;
use toml::Spanned;

#[derive(Debug)]
pub struct Fault {
    span: Range<usize>,
    pub message: String,
}

impl Fault {
    pub fn at<T>(place: &Spanned<T>, message: impl Into<String>) -> Self {
        Self { span: place.span(), message: message.into() }
    }

    pub fn render(self, text: &str, path: &str) -> Error {
        let start = text[..self.span.start].rfind('\n').map_or(0, |newline| newline + 1);
        let line = hide_password(text[start..].lines().next().unwrap_or_default());
        // A no-break space or a curly quote looks like the real thing.
        let odd = text[self.span.start..].chars().next().filter(|c| !c.is_ascii());
        let label = odd.map(|odd| format!("this is U+{:04X}, not a plain space, quote or letter", u32::from(odd)));
        let within = |offset: usize| line.floor_char_boundary(offset - start);
        let snippet = Snippet::source(line.as_str())
            .path(path)
            .line_start(text[..start].matches('\n').count() + 1)
            .annotation(AnnotationKind::Primary.span(within(self.span.start)..within(self.span.end)).label(label));
        let report = [Level::ERROR.no_name().primary_title(hide_password(&self.message)).element(snippet)];
        Error::usage(Renderer::plain().render(&report))
    }
}

impl From<toml::de::Error> for Fault {
    fn from(error: toml::de::Error) -> Self {
        let mut message = error.message().replace("missing field", "missing setting");
        // serde writes: unknown field `typed`, expected one of `a`, `b`
        if let Some(rest) = message.strip_prefix("unknown field ") {
            let mut quoted = rest.split('`').skip(1).step_by(2);
            let typed = quoted.next().unwrap_or_default();
            message = match super::settings::suggestion(typed, quoted) {
                Some(suggestion) => format!("unknown setting `{typed}`{suggestion}"),
                None => format!("unknown setting {rest}"),
            };
        }
        Self { span: error.span().unwrap_or_default(), message }
    }
}

/// Cuts a line off where a password may begin. The line may be broken in any way, so it is not parsed.
pub fn hide_password(line: &str) -> String {
    let in_url = line.find("://").and_then(|at| {
        let colon = at + 3 + line[at + 3..].find(':')?;
        line[colon..].contains('@').then_some(colon + 1)
    });
    let named = line.find("password").and_then(|at| Some(at + line[at..].find('=')? + 1));
    match in_url.into_iter().chain(named).min() {
        Some(at) => format!("{}***", &line[..at]),
        None => line.to_owned(),
    }
}
