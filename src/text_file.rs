//! Reads the text files that users write.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use serde::de::DeserializeOwned;

use crate::catalog::{canonical, nearest};

const LARGEST_FILE: ByteSize = ByteSize::gib(1);

/// UTF-8, or whatever a byte order mark says.
pub fn read(path: &Path) -> Result<String> {
    let read = || {
        let (file, mut bytes) = (File::open(path)?, Vec::new());
        let within_limit = file.metadata()?.len() <= LARGEST_FILE.0
            && file.take(LARGEST_FILE.0 + 1).read_to_end(&mut bytes)? as u64 <= LARGEST_FILE.0;
        ensure!(within_limit, "it is larger than the limit of {LARGEST_FILE}; split it");
        let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!damaged, "it is not UTF-8 text; save it as UTF-8");
        Ok(text.into_owned())
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Parses TOML. A key or choice may be in any letter case, and an unknown one gets the nearest valid name.
pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    let mut text = text.replace("\r\n", "\n").replace('\r', "\n");
    loop {
        let error: toml::de::Error = match toml::from_str(&text) {
            Ok(parsed) => return Ok(parsed),
            Err(error) => error,
        };
        // serde quotes the unknown name first, then the valid ones.
        let mut quoted = error.message().split('`').skip(1).step_by(2);
        let unknown = quoted.next().filter(|_| error.message().starts_with("unknown "));
        let slip = unknown.and_then(|unknown| Some((unknown, nearest(unknown, quoted)?)));
        if let (Some(span), Some((unknown, valid))) = (error.span(), slip)
            && canonical(unknown) == canonical(valid)
            && text[span.clone()].trim_matches(['"', '\'']) == unknown
        {
            text.replace_range(span, &format!("\"{valid}\""));
            continue;
        }
        // The line is not shown, since it may hold a key.
        let line = error.span().map(|span| format!("line {}: ", text[..span.start].matches('\n').count() + 1));
        let hint = slip.map(|(_, valid)| format!("; did you mean `{valid}`?"));
        let is_quoted = error.message().starts_with("invalid type: string");
        let hint = hint.or(is_quoted.then(|| "; a number takes no quotes, and a list needs [ ]".into()));
        bail!("{}{}{}", line.unwrap_or_default(), error.message().trim_end(), hint.unwrap_or_default());
    }
}
