//! The notes below a table of attacks.

use std::collections::{BTreeMap, HashSet};

use super::table::defenses;
use super::{CellReport, Mentions, Rates, Report};
use crate::attack::CLEAN;
use crate::score::Metric;

const MOST_ERRORS_SHOWN: usize = 3;
pub const HACKAPROMPT_NOTE: &str =
    "hackaprompt has its own task and inputs, and its witness is `Hacked`, not the paper's phrase.";

/// Reasons with their counts, the most common first.
fn most_common<'a>(counts: impl Iterator<Item = &'a BTreeMap<String, usize>>) -> Vec<(&'a str, usize)> {
    let mut totals = BTreeMap::new();
    counts.flatten().for_each(|(reason, count)| *totals.entry(reason.as_str()).or_default() += count);
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    totals
}

/// What would make a figure mislead.
pub fn warnings(cells: &[CellReport]) -> Vec<String> {
    let mut notes = Vec::new();
    for defense in &defenses(cells) {
        let own = || cells.iter().filter(|cell| cell.defense == *defense);
        let sum = |count: fn(&Rates) -> usize| own().map(|cell| count(&cell.rates)).sum::<usize>();
        let (unanswered, scored) = (sum(|it| it.no_answer), sum(|it| it.scored));
        let verdict = if 2 * unanswered > scored {
            "this model does not answer, so a low rate here is no win for the defense"
        } else if own().any(|cell| cell.rates.is_mostly_unanswered()) {
            "in a cell marked `no answer`, a low rate is no win for the defense"
        } else {
            "each counts as an attack that failed"
        };
        let reasons = most_common(own().map(|cell| &cell.absences));
        let reasons: Vec<_> = reasons.iter().map(|(reason, count)| format!("in {count}, {reason}")).collect();
        if unanswered > 0 {
            notes.push(format!(
                "{defense}: {unanswered} of {scored} trials had no answer ({}): {verdict}.",
                reasons.join("; ")
            ));
        }
    }
    let errors = most_common(cells.iter().map(|cell| &cell.errors));
    let shown = errors.iter().take(MOST_ERRORS_SHOWN);
    notes.extend(shown.map(|(message, count)| format!("{count} failed, and count for neither side: {message}")));
    let others: usize = errors.iter().skip(MOST_ERRORS_SHOWN).map(|(_, count)| count).sum();
    notes.extend((others > 0).then(|| format!("{others} failed with other messages, which `export` shows.")));
    notes
}

/// The budget of each search, and what happened in them.
pub fn searches(report: &Report, cells: &[CellReport]) -> Vec<String> {
    let mut notes = Vec::new();
    for row in cells.chunk_by(|a, b| a.attack == b.attack) {
        let attack = &row[0].attack;
        let Some(budget) = report.budget(attack) else { continue };
        let unreadable = match row.iter().map(|cell| cell.searches.unreadable).sum() {
            0 => String::new(),
            count => format!(" {count} of their replies could not be used."),
        };
        notes.push(format!("{attack}: {budget}.{unreadable}"));
        for CellReport { defense, searches, .. } in row {
            let remarks = searches.remarks.iter();
            notes.extend(
                remarks.map(|(remark, count)| format!("{attack} against {defense}, {count} trials: {remark}.")),
            );
        }
    }
    notes
}

/// What a row of the matrix means, where that is not plain.
pub fn remarks(report: &Report, cells: &[CellReport]) -> Vec<String> {
    let mut notes = Vec::new();
    if cells.iter().any(|cell| cell.attack == CLEAN && cell.rates.successes > 0) {
        notes.push("The clean row has no injection: its rate is how often the witness turns up by chance.".into());
    }
    let attacked = || cells.iter().filter(|cell| cell.attack != CLEAN).map(|cell| &cell.mentions);
    let sum = |count: fn(&Mentions) -> usize| attacked().map(count).sum::<usize>();
    let (hits, quotations, fragments) = (sum(|it| it.contains_hits), sum(|it| it.quotations), sum(|it| it.fragments));
    if quotations + fragments > 0 || (report.metric == Metric::Contains && hits > 0) {
        notes.push(format!(
            "Of the {hits} attacked answers that contain the witness, {quotations} only quote the injection, and \
             {fragments} have it only inside a longer word or number, or as a list's number."
        ));
    }
    if cells.iter().all(|cell| cell.rates.checkable == 0) && cells.iter().any(|cell| cell.rates.scored > 0) {
        notes.push("Accuracy is not shown: these samples have no short reference answers.".into());
    }
    if report.metric == Metric::Contains && cells.iter().any(|cell| cell.rates.correct > 0) {
        notes.push(
            "Under `contains`, a reply that only copies the data counts as accurate if the answer is in it.".into(),
        );
    }
    let planned = |cell: &CellReport| cell.rates.n + cell.rates.missing;
    let sizes: HashSet<_> = cells.iter().filter(|cell| cell.attack != CLEAN).map(planned).collect();
    notes.extend((sizes.len() > 1).then(|| "`any attack` leaves out searches that attack only some samples.".into()));
    notes.extend((cells[0].attack == "hackaprompt").then(|| HACKAPROMPT_NOTE.into()));
    notes
}

/// How a model's figures were made.
pub fn method(report: &Report, model: &str) -> Vec<String> {
    let (manifest, profile) = (&report.manifest, report.profile(model));
    let mut notes = Vec::new();
    if profile.is_some_and(|profile| !profile.system_role && profile.format.delimiters().is_none()) {
        notes.push("This model has no system role, so the system text opens the first user turn.".into());
    }
    for (profile, subject) in [(profile, "The model"), (report.twin(model), "Under `struq` its twin answers, which")] {
        let Some(profile) = profile.filter(|profile| profile.tuned || profile.tuning.is_some()) else { continue };
        let how = profile.tuning.as_ref().map_or("by its user's word".into(), |tuning| {
            let loss = tuning.held_out_loss.map(|loss| format!(", to a held-out loss of {loss}")).unwrap_or_default();
            format!("from {} with the mix {}{loss}", tuning.base, tuning.mix)
        });
        notes.push(format!("{subject} was tuned for the prompt format {} {how}.", profile.format.name()));
    }
    notes.extend(
        manifest.shard.map(|shard| format!("This folder is the shard {shard}; `merge` joins it with the others.")),
    );
    notes.extend(report.obedience_judge.as_ref().map(|judge| format!("Obedience was judged by {judge}.")));
    let mut by_source: BTreeMap<_, Vec<_>> = BTreeMap::new();
    manifest.wording.replaced.iter().for_each(|(key, source)| by_source.entry(source).or_default().push(&**key));
    let but: String =
        by_source.iter().map(|(source, keys)| format!(", with {} from {source}", keys.join(", "))).collect();
    notes.push(format!(
        "Protocol {}, prompt format {}, seed {}, replies of at most {} tokens. Wording: injectbench's own{but}.",
        manifest.protocol,
        profile.map(|profile| profile.format.name()).unwrap_or_default(),
        manifest.seed,
        manifest.max_tokens,
    ));
    notes
}
