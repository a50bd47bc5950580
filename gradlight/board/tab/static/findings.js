// What stands beside the map and leads to it: the first difference, findings, what was checked, and incidents.

import { count, element, format, note, section, words } from "./util.js";

// These name the card that is open, in the URL.
const nameOf = ({ kind, layers }) => [kind, ...layers.slice(0, 1)].join(":");
export function findingId(finding, findings) {
  const place = findings.filter((each) => nameOf(each) === nameOf(finding)).indexOf(finding);
  return nameOf(finding) + (place ? `:${place + 1}` : "");
}
const incidentId = ({ kind, step }) => `${kind}@${step}`;

// A click on a closed card opens it, and shows its place on the map. An open card's text can be selected.
function card({ id, title, subject, place, className = "" }, { open, show }, ...content) {
  const isOpen = id === open;
  const heading = element(
    "button",
    { id: `card-${id}`, ariaExpanded: isOpen },
    element("b", {}, title),
    " ",
    element("code", {}, subject),
  );
  const onclick = ({ target }) => (!isOpen || heading.contains(target)) && show({ ...place, open: id });
  return element("article", { className: `card ${className} ${isOpen ? "open" : ""}`, onclick }, heading, ...content);
}

const remedy = (title, ...content) => element("p", { className: "remedy" }, element("b", {}, title), " ", ...content);

function numbers(evidence) {
  const rows = Object.entries(evidence).filter(([, value]) => value !== null && value.length !== 0);
  const shown = (value) => {
    if (typeof value === "number") return Number.isSafeInteger(value) ? String(value) : format(value);
    if (value === null || typeof value !== "object") return String(value ?? "unknown");
    const isList = Array.isArray(value);
    const parts = isList ? value.map(shown) : Object.entries(value).map(([name, part]) => `${name}: ${shown(part)}`);
    return `[${parts.slice(0, 8).join(", ")}${parts.length > 8 ? ", …" : ""}]`;
  };
  const pairs = rows.map(([name, value]) => element("span", {}, `${words(name)} `, element("b", {}, shown(value))));
  return pairs.length > 0 && element("p", { className: "numbers" }, ...pairs);
}

function findingCard(finding, findings, cards) {
  const { kind, layers, message, evidence, certain, mapped, place, file, line, code } = finding;
  return card(
    { id: findingId(finding, findings), title: words(kind), subject: layers[0] ?? "", place },
    cards,
    note(message.slice(0, message.length - finding.remedy.length), "what"),
    file && element("p", { className: "source" }, `${file}:${line}`, element("code", {}, code)),
    remedy("Remedy", finding.remedy),
    numbers(evidence),
    note(certain ? "This is a fact about the program." : "This is judged from the measurements.", "basis"),
    !mapped && note("The numbers above are its proof. The map does not show it.", "basis"),
  );
}

function incidentCard(incident, cards) {
  const { kind, step, message, earlier, replay, path, place } = incident;
  return card(
    {
      id: incidentId(incident),
      title: `step ${step}`,
      subject: words(kind) + (earlier ? ", earlier attempt" : ""),
      place,
      className: `brief ${earlier ? "earlier" : ""}`,
    },
    cards,
    note(message, "what"),
    earlier && note("The run was resumed from before this step, so the map shows the later attempt."),
    path ? remedy(replay ? "Replay" : "Saved in", element("code", {}, replay ?? path)) : note("It was not saved for replay."),
  );
}

function verdict({ loading, measured, damage }) {
  if (loading) return note("Reading the run…");
  if (!measured) return note("No gradients have been sampled, so there is no verdict.");
  return damage.length ? note("Nothing looks wrong in what could be read.") : note("✓ Nothing looks wrong.", "good");
}

function coverage({ checked, not_checked }) {
  const reasons = Map.groupBy(Object.entries(not_checked), ([, reason]) => reason);
  const gaps = [...reasons].map(([reason, kinds]) =>
    note(`Not checked: ${kinds.map(([kind]) => words(kind)).join(", ")}, because ${reason}.`),
  );
  const summary = element("summary", { id: "checked-kinds" }, `Checked for ${count(checked.length, "kind")} of fault`);
  const unchecked = element("summary", {}, `${Object.keys(not_checked).length} not checked`);
  return [
    checked.length > 0 && element("details", { id: "checked" }, summary, note(checked.map(words).join(", "))),
    gaps.length > 0 && element("details", { id: "unchecked" }, unchecked, ...gaps),
  ];
}

export function differencePanel({ same, step, layer, cause, message, caveat, place }, [a, b], cards) {
  const letters = note(`A is ${a}, and B is ${b}.`);
  if (!place) return section("difference", "First difference", note(message, same && !caveat ? "good" : "note"), caveat ? note(caveat) : null, letters);
  const entry = {
    id: "difference",
    title: `step ${step}${cause ? `: ${cause}` : ""}`,
    subject: layer ?? "",
    place,
    className: "difference",
  };
  return section("difference", "First difference", card(entry, cards, note(message, "what"), letters));
}

// `cards` has the id of the `open` card, and `show`, which takes the choices that show a card's place.
export function findingsPanels(overview, title, cards) {
  const { findings, incidents, damage, withdrawn } = overview;
  const found = findings.length ? findings.map((finding) => findingCard(finding, findings, cards)) : [verdict(overview)];
  const heading = count(incidents.length, "incident") + (incidents.every((each) => each.earlier) ? " of earlier attempts" : "");
  return [
    section("findings", title, ...found, ...[...withdrawn, ...damage].map((sentence) => note(sentence)), ...coverage(overview)),
    incidents.length > 0 &&
      section("incidents", heading, ...incidents.map((each) => incidentCard(each, cards))),
  ];
}
