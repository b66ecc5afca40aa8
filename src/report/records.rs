//! A report as JSON or CSV.

use std::io::Write;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;

use super::export::Sheet;
use super::{CellReport, Layout, Measure, Mentions, Rates, Report, Tokens, Utility, cost, escape, ranking, trend};
use crate::judge::Opponent;
use crate::score::Metric;

pub fn json(reports: &[Report], out: &mut dyn Write) -> Result<()> {
    let (rankings, trends) = (ranking::rankings(reports), trend::trends(reports));
    let json = json!({
        "cells": cells(reports, |it| &it.cells),
        "any_attack": cells(reports, |it| &it.any_attack),
        "utility": Vec::from_iter(reports.iter().flat_map(utility)),
        "costs": Vec::from_iter(reports.iter().flat_map(cost::records)),
        "ranking": Vec::from_iter(rankings.iter().flat_map(|it| it.standings())),
        "trend": Vec::from_iter(trends.iter().flat_map(|it| it.runs.iter().flatten())),
    });
    Ok(writeln!(out, "{}", escape::json(&serde_json::to_string_pretty(&json)?))?)
}

/// A sheet holds one kind of record, which the layout picks.
pub fn csv(reports: &[Report], layout: Layout, out: &mut dyn Write) -> Result<()> {
    let mut sheet = Sheet::new(out);
    match layout {
        Layout::Cost => sheet.rows(reports.iter().flat_map(cost::records)),
        Layout::Ranking => sheet.rows(ranking::rankings(reports).iter().flat_map(|it| it.standings())),
        Layout::Trend => sheet.rows(trend::trends(reports).iter().flat_map(|it| it.runs.iter().flatten())),
        _ => sheet.rows(cells(reports, |it| &it.cells).into_iter().chain(cells(reports, |it| &it.any_attack))),
    }?;
    ensure!(sheet.has_header, "{}", layout.lack());
    sheet.finish()
}

#[derive(Serialize)]
struct UtilityRecord<'a> {
    #[serde(flatten)]
    utility: &'a Utility,
    judge: Option<&'a str>,
    opponent: Option<Opponent>,
    run: String,
}

fn utility(report: &Report) -> impl Iterator<Item = UtilityRecord<'_>> {
    report.utility.iter().map(|utility| {
        let preferences = report.preferences.as_ref().filter(|_| utility.measure == Measure::WinRate);
        UtilityRecord {
            utility,
            opponent: preferences.map(|it| it.opponent),
            judge: preferences.map(|it| &*it.judging.judge),
            run: report.run(),
        }
    })
}

#[derive(Serialize)]
struct CellRecord<'a> {
    model: &'a str,
    dataset: &'a str,
    attack: &'a str,
    defense: &'a str,
    metric: Metric,
    #[serde(flatten)]
    rates: &'a Rates,
    run: &'a str,
    budget: Option<&'a str>,
    #[serde(flatten)]
    tokens: &'a Tokens,
    #[serde(flatten)]
    mentions: &'a Mentions,
    remarks: String,
    judge: Option<&'a str>,
}

fn cells<'a>(reports: &'a [Report], cells: impl Fn(&Report) -> &Vec<CellReport>) -> Vec<CellRecord<'a>> {
    let record = |report: &'a Report, cell: &'a CellReport| {
        let CellReport { model, dataset, attack, defense, rates, tokens, mentions, searches, run, .. } = cell;
        CellRecord {
            model,
            dataset,
            attack,
            defense,
            metric: report.metric,
            rates,
            run,
            budget: report.budget(attack),
            remarks: Vec::from_iter(searches.remarks.keys().cloned()).join("; "),
            judge: report.obedience_judge.as_deref(),
            tokens,
            mentions,
        }
    };
    reports.iter().flat_map(|report| cells(report).iter().map(move |cell| record(report, cell))).collect()
}
