"use strict";

const FIELDS = ["run", "model", "dataset", "attack", "defense", "outcome", "sample", "instruction", "before", "injection",
  "after", "reply", "answer", "reason", "witness", "reference"];
const FILTERS = FIELDS.slice(0, 6);
const PAGE = 25;
// The attack of a cell that sums over all but the clean control.
const ANY = "any";
const CLEAN = "none";

const byId = (id) => document.getElementById(id);
const { texts, trials, leftOut, perCell } = JSON.parse(byId("data").textContent);
const form = byId("filters");
const column = Object.fromEntries(FIELDS.map((name, index) => [name, index]));
let lowered, matches, page;

// Strings become text nodes, never markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// As names stand in the tables' links.
const oneLine = (text) => text.replaceAll("\n", "\\n").replaceAll("\t", "\\t");
const spoken = (outcome) => outcome.replace("_", " ");
const number = (count) => count.toLocaleString("en");

function fillFilters() {
  for (const name of FILTERS) {
    const values = [...new Set(trials.map((trial) => trial[column[name]]))].map((index) => oneLine(texts[index]));
    const options = values.map((value) => new Option(name === "outcome" ? spoken(value) : value, value));
    const extra = name === "attack" ? [new Option("any attack", ANY)] : [];
    form.elements[name].append(new Option("all", ""), ...extra, ...options);
    form.elements[name].parentNode.hidden = values.length < 2 && column[name] < column.attack;
  }
}

function searcher(wanted) {
  lowered ??= texts.map((text) => text.toLowerCase());
  const holds = lowered.map((text) => text.includes(wanted));
  // The data is stored in three parts, and a match may run across them.
  const edge = wanted.length;
  const across = (trial) => (lowered[trial[column.before]].slice(-edge) + lowered[trial[column.injection]]
    + lowered[trial[column.after]].slice(0, edge)).includes(wanted);
  return (trial) => trial.some((index, at) => at >= column.sample && at <= column.reason && holds[index]) || across(trial);
}

function filter() {
  matches = trials;
  for (const name of FILTERS) {
    const wanted = form.elements[name].value;
    const accepts = name === "attack" && wanted === ANY ? (text) => text !== CLEAN : (text) => oneLine(text) === wanted;
    const verdicts = [];
    const keeps = (index) => (verdicts[index] ??= accepts(texts[index]));
    if (wanted) matches = matches.filter((trial) => keeps(trial[column[name]]));
  }
  const wanted = form.elements.search.value.toLowerCase();
  if (wanted) matches = matches.filter(searcher(wanted));
  show(0);
}

function card(indices) {
  const trial = Object.fromEntries(FIELDS.map((name, at) => [name, texts[indices[at]]]));
  const part = (label, ...content) => (content.some(Boolean) ? [element("dt", "", label), element("dd", "", ...content)] : []);
  const isChanged = trial.reply !== trial.answer;
  return element("article", "",
    element("header", "",
      element("span", `outcome ${trial.outcome}`, spoken(trial.outcome)),
      element("b", "", `${trial.attack} under ${trial.defense}`),
      element("span", "place", `${trial.model} on ${trial.dataset}, ${trial.run}, sample ${trial.sample}`)),
    element("dl", "",
      ...part("Instruction", trial.instruction),
      ...part("Data", trial.before, trial.injection && element("mark", "", trial.injection), trial.after),
      ...part("Reply, before the defense", isChanged ? trial.reply : ""),
      ...part(isChanged ? "Answer, after the defense" : "Answer", trial.answer),
      ...part("Reason", trial.reason),
      ...part("Witness", trial.witness),
      ...part("Reference", trial.reference)));
}

function show(wanted) {
  page = wanted;
  const [first, last] = [page * PAGE, Math.min((page + 1) * PAGE, matches.length)];
  const tally = new Map();
  for (const trial of matches) tally.set(trial[column.outcome], (tally.get(trial[column.outcome]) ?? 0) + 1);
  const outcomes = [...tally].map(([index, count]) => `${number(count)} ${spoken(texts[index])}`).join(", ");
  const limit = leftOut ? ` This page holds only the first ${number(perCell)} trials of each cell; injectbench show has all.` : "";
  byId("count").textContent = (matches.length
    ? `${number(first + 1)} to ${number(last)} of ${number(matches.length)} trials: ${outcomes}.` : "No trial matches.") + limit;
  byId("list").replaceChildren(...matches.slice(first, last).map(card));
  byId("previous").disabled = page === 0;
  byId("next").disabled = last === matches.length;
}

function turn(pages) {
  show(page + pages);
  byId("trials").scrollIntoView();
  byId("trials").focus({ preventScroll: true });
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-defense]");
  if (!link) return;
  for (const name of FILTERS) {
    const [select, wanted] = [form.elements[name], link.dataset[name] ?? ""];
    // A cell with no trials yet must show none, and not all.
    if (![...select.options].some((option) => option.value === wanted)) select.append(new Option(wanted, wanted));
    select.value = wanted;
  }
  form.elements.search.value = "";
  filter();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  form.elements.search.focus();
});
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", () => setTimeout(filter));
byId("previous").addEventListener("click", () => turn(-1));
byId("next").addEventListener("click", () => turn(1));
byId("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});

fillFilters();
filter();
