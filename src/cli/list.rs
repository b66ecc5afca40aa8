//! `injectbench list`.

use std::io::Write;

use anyhow::Result;
use clap::ValueEnum;
use injectbench::catalog::{ATTACKS, Catalog, DEFENSES, SUITES};
use injectbench::data::registry::{self, STARTER, STARTER_DESCRIPTION};

const NAME_WIDTH: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    Attacks,
    Defenses,
    Datasets,
    Suites,
}

pub fn write(only: Option<Kind>, out: &mut dyn Write) -> Result<()> {
    for kind in Kind::value_variants().iter().filter(|kind| only.is_none_or(|only| only == **kind)) {
        writeln!(out, "{kind:?}")?;
        for (name, description) in entries(*kind) {
            let (first, rest) = (format!("  {name:NAME_WIDTH$}"), " ".repeat(NAME_WIDTH + 2));
            let options = textwrap::Options::new(100).initial_indent(&first).subsequent_indent(&rest);
            writeln!(out, "{}", textwrap::fill(&description, options))?;
        }
    }
    Ok(())
}

fn entries(kind: Kind) -> Vec<(&'static str, String)> {
    let files = |catalog: &'static Catalog| {
        let described = catalog.entries().into_iter().map(|entry| {
            let aliases: String = entry.aliases.iter().map(|alias| format!(" (also `{alias}`)")).collect();
            (entry.name, entry.description + &aliases)
        });
        described.collect()
    };
    match kind {
        Kind::Attacks => files(&ATTACKS),
        Kind::Defenses => files(&DEFENSES),
        Kind::Suites => files(&SUITES),
        Kind::Datasets => {
            let public = registry::entries()
                .iter()
                .map(|it| (&*it.name, format!("{}. Licence: {}", it.description, it.licence)));
            [(STARTER, STARTER_DESCRIPTION.into())].into_iter().chain(public).collect()
        }
    }
}
