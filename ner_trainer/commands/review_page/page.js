// The review page. An entity is [start, end, type]. Here its offsets count UTF-16 units, as the browser does, and in
// the page's content and the saved file they count code points. Users' text only ever becomes a text node.
"use strict";

const byId = (id) => document.getElementById(id);
const { id: pageId, types, typesId, saveAs, items } = JSON.parse(byId("content").textContent);
const textBox = byId("text");
const TYPE_KEYS = "1234567890qwetuiopadfghjlcv"; // less the letters of COMMANDS

// ---- Offsets and words

const WORD_LETTER = /^[\p{L}\p{N}\p{M}_]/u;
const UNSPACED = /^[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Myanmar}\p{sc=Khmer}ー]/u;
const BLANK = /^[\s\x1c-\x1f\x85\p{Cf}]+$/u;
const segmenter = new Intl.Segmenter();

/** List the offset in UTF-16 units of each code point of a text, and of its end. */
function unitOffsets(text) {
  const offsets = [0];
  for (const character of text) offsets.push(offsets.at(-1) + character.length);
  return offsets;
}

/** Map each offset in UTF-16 units to one in code points. */
const pointOffsets = (text) => new Map(unitOffsets(text).map((units, points) => [units, points]));
const recount = (spans, convert) => (spans ?? []).map(([start, end, ...rest]) => [convert(start), convert(end), ...rest]);

/** Cut a text into visible characters and into words. In a script without spaces, each character is a word. */
function segment(text) {
  const characters = [], words = [];
  let isInWord = false;
  for (const { index, segment: character } of segmenter.segment(text)) {
    if (character === "\xad" && isInWord) continue; // a soft hyphen
    const end = index + character.length, isLetter = WORD_LETTER.test(character) && !UNSPACED.test(character);
    if (!BLANK.test(character)) {
      characters.push([index, end]);
      if (isLetter && isInWord) words.at(-1)[1] = end;
      else words.push([index, end]);
    }
    isInWord = isLetter;
  }
  return { characters, words };
}

const overlap = (one, other) => one[0] < other[1] && other[0] < one[1];
const holds = (outer, inner) => outer[0] <= inner[0] && inner[1] <= outer[1];
const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const sorted = (entities) => entities.toSorted((a, b) => a[0] - b[0] || b[1] - a[1] || (a[2] < b[2] ? -1 : 1));
const anyOverlap = (inOrder = []) => inOrder.some((entity, at) => at && overlap(entity, inOrder[at - 1]));
const lacks = (entities) => {
  const known = new Set(entities.map(String));
  return (entity) => !known.has(String(entity));
};

/** Return the range of all the words or characters that a range touches, or null if it touches none. */
function snap(range, units) {
  const touched = units.filter((unit) => overlap(unit, range));
  return touched.length ? [touched[0][0], touched.at(-1)[1]] : null;
}

const converted = new Map();

/** Return an item with its offsets in UTF-16 units. Only those that are looked at are converted. */
function itemAt(index) {
  if (!converted.has(index)) {
    const item = items[index], offsets = unitOffsets(item.text);
    const inUnits = (spans) => sorted(recount(spans, (points) => offsets[points]));
    const [entities, unlabelled] = [item.entities, item.unlabelled].map(inUnits);
    converted.set(index, { ...item, entities, unlabelled, model: item.model && inUnits(item.model) });
  }
  return converted.get(index);
}

// ---- The work, and keeping it. Other local pages can read this storage, so it gets offsets and types but no text.

const STORAGE_PREFIX = `ner_trainer.${pageId}.`;
// By a text's key: {entities, reviewed, saved}. `reviewed` is the id of the types that were on offer then, or else
// GIVEN for a text that came reviewed, in a file that a page had saved.
const kept = new Map(), GIVEN = "given";
const undoable = [], redoable = [];
const taken = new Set(); // the texts whose last change was to take the model's labels

function keep(key, value) {
  kept.set(key, value);
  const store = () => localStorage.setItem(STORAGE_PREFIX + key, JSON.stringify(value));
  try {
    try {
      store();
    } catch { // it is full, so forget what other pages have saved to files
      for (const [other, json] of Object.entries(localStorage)) {
        const isOtherPage = other.startsWith("ner_trainer.") && !other.startsWith(STORAGE_PREFIX);
        if (isOtherPage && json.includes('"saved":true')) localStorage.removeItem(other);
      }
      store();
    }
  } catch {
    byId("no-storage").hidden = false;
  }
}

function recall(key, json) {
  if (key?.startsWith(STORAGE_PREFIX) && json) kept.set(key.slice(STORAGE_PREFIX.length), JSON.parse(json));
}

const workOn = (index) => kept.get(items[index].key) ?? (items[index].reviewed_types ? { reviewed: GIVEN, saved: true } : {});
const entitiesOf = (index) => workOn(index).entities ?? itemAt(index).entities;
const indices = () => [...items.keys()];
const isReviewed = (index) => Boolean(workOn(index).reviewed);
const isUnfinished = (index) => !isReviewed(index) && Boolean(workOn(index).entities);
const isUnsaved = (index) => isReviewed(index) !== Boolean(workOn(index).saved) || workOn(index).saved === "outdated";

function reviewedTypes(index) {
  const { reviewed } = workOn(index);
  return (reviewed === GIVEN ? items[index].reviewed_types : kept.get(`types.${reviewed}`)) ?? types;
}

/** List the types that were added to the page after a text was reviewed. */
const outstanding = (index) => (workOn(index).reviewed === typesId ? [] : types.filter(lacks(reviewedTypes(index))));
const isDone = (index) => isReviewed(index) && !outstanding(index).length;

/** List the types that the data leaves unknown in a text. In a saved file, reviewing the text again settles them. */
function unknownTypes(index) {
  const { unlabelled_types: unknown = [], reviewed_types: isFromSavedFile } = items[index];
  return isFromSavedFile ? unknown.filter(lacks(types)) : unknown;
}

/** Set a text's entities and whether it is reviewed. Entities that are as the page had them are not stored. */
function setWork(index, entities, reviewed) {
  const saved = workOn(index).saved && "outdated";
  taken.delete(index);
  keep(items[index].key, { entities: same(entities, itemAt(index).entities) ? undefined : entities, reviewed, saved });
}

/** Change the current text so that it can be undone. */
function change({ entities = entitiesOf(current), reviewed = workOn(current).reviewed }) {
  const before = [entitiesOf(current), workOn(current).reviewed], after = [sorted(entities), reviewed || undefined];
  if (same(before, after)) return;
  undoable.push([current, ...before]);
  redoable.length = 0;
  setWork(current, ...after);
}

/** Undo or redo: restore the last state in one history, and put the one that it replaces into the other. */
function restore(from, to) {
  if (!from.length) return;
  const [index, ...state] = from.pop();
  to.push([index, entitiesOf(index), workOn(index).reviewed]);
  setWork(index, ...state);
  goTo(index);
}

/** Format a reviewed text as a line of the saved file. */
function savedLine(index) {
  const { text, unlabelled, fields } = items[index], offsets = pointOffsets(text);
  const missing = [...new Set([...unknownTypes(index), ...outstanding(index)])];
  const line = {
    text,
    entities: recount(entitiesOf(index), (units) => offsets.get(units)),
    reviewed_types: reviewedTypes(index).filter(lacks(missing)),
    unlabelled,
    unlabelled_types: missing.length ? missing : undefined,
  };
  return `${JSON.stringify(line).slice(0, -1)},${fields.slice(1)}\n`;
}

function save() {
  const reviewed = indices().filter(isReviewed);
  if (!reviewed.length) return say("No text is reviewed yet. Press Enter when a text's labels are right.");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(reviewed.map(savedLine), { type: "application/jsonl" }));
  link.download = saveAs;
  link.click();
  for (const index of indices().filter(isUnsaved)) keep(items[index].key, { ...workOn(index), saved: isReviewed(index) });
  showProgress();
  say(`Downloaded ${counted(reviewed.length)} as ${saveAs}.${describeUnfinished()}`);
}

// ---- Showing a text

let current = 0, units = null; // the index of the text on show, and its words and characters
let chosen = null; // the entity that a type's key would retype
let cursor = null; // after an arrow key: the range that it selected, and the word or character at each end

const counted = (count) => `${count.toLocaleString("en")} text${count === 1 ? "" : "s"}`;
const colour = (element, type) => element.style.setProperty("--hue", (250 + 137.5 * types.indexOf(type)) % 360);
const entityOf = new WeakMap(); // for each <mark>

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Make the tag that shows an entity's type. It has no text, so it never shifts the offsets of a selection. */
function tagOf([, , type]) {
  const tag = element("span", { className: "tag" });
  tag.dataset.type = type;
  return tag;
}

/** Fill a box with a text and a <mark> for each entity. One that crosses another is drawn in pieces. */
function draw(box, entities, rivals) {
  const { text, unlabelled } = itemAt(current), isDisputed = rivals ? lacks(rivals) : () => false;
  const missed = rivals?.filter((rival) => !entities.some((entity) => overlap(entity, rival))) ?? [];
  const ranges = [[0, text.length], ...entities, ...missed, ...unlabelled];
  const edges = [...new Set(ranges.flatMap(([start, end]) => [start, end]))].sort((a, b) => a - b);
  // A browser breaks no line at a lone CR, and selects across CRLF. Each stand-in is as long, so the offsets hold.
  const shown = text.replace(/\r(?![\r\n])/g, "\n").replaceAll("\r", " ");
  const root = document.createDocumentFragment(), open = [];
  let active = [], next = 0;
  for (let at = 1; at < edges.length; at++) {
    const piece = [edges[at - 1], edges[at]];
    active = active.filter((entity) => entity[1] > piece[0]);
    while (entities[next]?.[0] === piece[0]) active.push(entities[next++]);
    const changed = open.findIndex((mark, depth) => entityOf.get(mark) !== active[depth]);
    if (changed >= 0) open.length = changed;
    for (const entity of active.slice(open.length)) {
      const mark = element("mark", { className: isDisputed(entity) ? "disputed" : "" });
      colour(mark, entity[2]);
      entityOf.set(mark, entity);
      (open.at(-1) ?? root).append(mark);
      open.push(mark);
    }
    const words = shown.slice(...piece);
    const kinds = Object.entries({ missed, unlabelled }).filter(([, spans]) => spans.some((span) => holds(span, piece)));
    const className = kinds.map(([name]) => name).join(" ");
    (open.at(-1) ?? root).append(className ? element("span", { className }, words) : words);
    for (const mark of open.filter((mark) => entityOf.get(mark)[1] === piece[1])) mark.append(tagOf(entityOf.get(mark)));
  }
  box.replaceChildren(root);
}

/** Name the entities that `others` lacks. In a long text, the disputes would otherwise have to be searched for. */
function listChanges(verb, entities, others) {
  const names = entities.filter(lacks(others)).flatMap(([start, end, type], at) => [
    at ? ", " : `The model ${verb} `,
    element("strong", {}, element("bdi", {}, items[current].text.slice(start, end))),
    element("small", {}, ` ${type}`),
  ]);
  return names.length ? [...names, ". "] : [];
}

function show() {
  const { model, place = "", unlabelled, other_copies: copies } = itemAt(current);
  const entities = entitiesOf(current), unknown = unknownTypes(current);
  draw(textBox, entities, model);
  if (model) {
    draw(byId("model"), model, entities);
    byId("changes").replaceChildren(...listChanges("adds", model, entities), ...listChanges("drops", entities, model));
  }
  for (const id of ["changes", "dispute", "keep", "take"]) byId(id).hidden = !model;
  byId("accept").classList.toggle("primary", !model);
  byId("position").value = current + 1;
  byId("reviewed").checked = isReviewed(current);
  byId("place").textContent = place;
  byId("note").textContent = [
    unlabelled.length && "Nobody has labelled the words in italics. They stay unknown, but for entities that you add.",
    unknown.length && `Nobody has looked for ${unknown.join(", ")} here, and that stays unknown.`,
    outstanding(current).length && `This text was reviewed without ${outstanding(current).join(", ")}. Look for that too, and press Enter.`,
    copies && `The data also has this text with other labels (copies: ${copies}). Your verdict replaces those too. To leave them, press N.`,
    anyOverlap(entities) && "Some entities overlap here. To learn both, train with --head spans.",
  ].filter(Boolean).join(" ");
  showProgress();
  choose(null);
}

function showProgress() {
  const done = indices().filter(isDone).length, unsaved = indices().filter(isUnsaved).length;
  Object.assign(byId("progress"), { max: items.length, value: done });
  const total = items.length.toLocaleString("en"), rest = unsaved ? `, ${unsaved.toLocaleString("en")} unsaved` : "";
  byId("count").textContent = `${done.toLocaleString("en")} of ${total} reviewed${rest}`;
  const disabled = { undo: !undoable.length, redo: !redoable.length, previous: !current, next: current === items.length - 1 };
  for (const id in disabled) byId(id).disabled = disabled[id];
  if (done === items.length && unsaved) say("Every text is reviewed. Press S to save them.");
  else if (isUnfinished(current)) say("Press Enter when this text's labels are right. Only then is it saved.", false);
  else say(describeUnfinished() || (done ? "" : "Select words, and press a type's key. Then press Enter."), false);
}

function describeUnfinished() {
  const unfinished = indices().filter(isUnfinished);
  const which = `${counted(unfinished.length)}, the first being text ${unfinished[0] + 1}`;
  return unfinished.length ? ` Edited but not marked as reviewed, and so not saved: ${which}.` : "";
}

function say(message, isUrgent = true) {
  Object.assign(byId("status"), { textContent: message, className: isUrgent ? "urgent" : "" });
}

function goTo(index) {
  if (!items[index]) return;
  if (index !== current || !units) {
    current = index;
    units = segment(items[index].text);
    document.querySelector("main").scrollTop = 0;
  }
  keep("position", items[index].key);
  show();
  textBox.focus({ preventScroll: true });
}

function goToTyped() {
  const index = byId("position").value - 1;
  goTo(items[index] ? index : current);
}

// ---- Selecting

/** Return the offset in the text of a place in the document. One before the text is 0, and one after it its end. */
function offsetAt(node, offset) {
  const range = new Range();
  range.selectNodeContents(textBox);
  const side = range.comparePoint(node, offset);
  if (side === 0) range.setEnd(node, offset);
  return side < 0 ? 0 : range.toString().length;
}

/** Return the text node and the offset in it at which a range of the text starts or ends. */
function placeOf(offset, isEnd) {
  const walker = document.createTreeWalker(textBox, NodeFilter.SHOW_TEXT);
  while (walker.nextNode() && offset >= walker.currentNode.length + isEnd) offset -= walker.currentNode.length;
  return [walker.currentNode, offset];
}

function domRange([start, end]) {
  const range = new Range();
  range.setStart(...placeOf(start, false));
  range.setEnd(...placeOf(end, true));
  return range;
}

/** Return the range of the text that is selected, which is empty after a click, or null. */
function selected() {
  const range = getSelection().rangeCount ? getSelection().getRangeAt(0) : null;
  if (!range?.intersectsNode(textBox)) return null;
  return [offsetAt(range.startContainer, range.startOffset), offsetAt(range.endContainer, range.endOffset)];
}

function reveal(range) {
  const main = document.querySelector("main"), view = main.getBoundingClientRect();
  const { top, bottom } = domRange(range).getBoundingClientRect();
  if (top < view.top || bottom > view.bottom) main.scrollTop += top - (view.top + view.bottom) / 2;
}

/** Make an entity the one that keys act on, or with null none. The arrows go on from there. */
function choose(entity) {
  chosen = entity;
  cursor = null;
  if (entity) getSelection().collapse(...placeOf(entity[1], true));
  for (const mark of textBox.querySelectorAll("mark")) mark.classList.toggle("chosen", same(entityOf.get(mark), entity));
}

/** Choose the next or the previous entity. Return false if there is none, so that Tab leaves the text. */
function chooseNext(step) {
  const entities = entitiesOf(current), at = entities.findIndex((entity) => same(entity, chosen));
  const [start] = selected() ?? [0], following = entities.findIndex((entity) => entity[1] > start);
  const entity = entities[at >= 0 ? at + step : (following < 0 ? entities.length : following) - (step < 0)];
  choose(entity ?? null);
  if (entity) reveal(entity);
  else getSelection().removeAllRanges();
  return Boolean(entity);
}

/** Return the word that stands nearest to `from` in the line above or below it. */
function inNextLine(from, step, among) {
  const { left, top, height } = domRange(from).getBoundingClientRect();
  let best = null;
  for (let at = among.findIndex((unit) => unit[1] > from[0]) + step; among[at]; at += step) {
    const box = domRange(among[at]).getBoundingClientRect(), distance = Math.abs(box.left - left);
    if (best && Math.abs(box.top - best.top) > height / 2) break;
    if (Math.abs(box.top - top) > height / 2 && !(best?.distance <= distance)) best = { at, distance, top: box.top };
  }
  return among[best?.at];
}

/** Select the next word or character in the direction of a key, or extend the selection to it. */
function move(key, extend, byCharacter) {
  const among = byCharacter ? units.characters : units.words, range = chosen ?? selected();
  const forward = getComputedStyle(textBox).direction === "rtl" ? "ArrowLeft" : "ArrowRight";
  const isOurs = cursor && same(cursor.range, range), isForward = [forward, "ArrowDown"].includes(key);
  const from = (isOurs ? cursor.head : range) ?? [0, 0];
  let head;
  if (key === "Home" || key === "End") head = among.at(key === "Home" ? 0 : -1);
  else if (key === "ArrowUp" || key === "ArrowDown") head = range && inNextLine(from, isForward ? 1 : -1, units.words);
  // From a whole word, a step by character goes into that word: to its first character, or to its last.
  else if (byCharacter && !cursor?.byCharacter && from[0] < from[1]) head = among[isForward ? "find" : "findLast"]((unit) => overlap(unit, from));
  else head = isForward ? among.find((unit) => unit[1] > from[1]) : among.findLast((unit) => unit[0] < from[0]);
  head ??= isOurs ? cursor.head : among.find((unit) => unit[1] > from[0]) ?? among.at(-1);
  let anchor = (extend && (isOurs ? cursor.anchor : range)) || head;
  if (byCharacter && extend) anchor = among.find((unit) => overlap(unit, anchor)) ?? head;
  const whole = [Math.min(anchor[0], head[0]), Math.max(anchor[1], head[1])];
  choose(null);
  getSelection().removeAllRanges();
  getSelection().addRange(domRange(whole));
  cursor = { range: whole, anchor, head, byCharacter };
  reveal(head);
}

// ---- Editing

/** Add an entity, in place of each other that overlaps it and that `mayStay` rejects. Return those. */
function add(entity, mayStay) {
  const replaced = entitiesOf(current).filter((other) => same(other, entity) || (overlap(other, entity) && !mayStay(other)));
  change({ entities: [...entitiesOf(current).filter(lacks(replaced)), entity] });
  show();
  choose(entity);
  textBox.focus({ preventScroll: true });
  return replaced;
}

/** Give a type to the selection or else to the chosen entity. Unless `exact`, the selection grows to whole words. */
function label(type, exact) {
  const range = selected();
  if (!range || range[0] === range[1]) {
    return chosen ? add([chosen[0], chosen[1], type], lacks([chosen])) : say("Select some words first.");
  }
  const isByCharacter = cursor?.byCharacter && same(cursor.range, range);
  const snapped = snap(range, exact || isByCharacter ? units.characters : units.words);
  if (!snapped) return say("Select some words first.");
  const isNested = (other) => holds(other, snapped) !== holds(snapped, other);
  const [lost] = add([...snapped, type], (other) => byId("nest").checked && isNested(other)).filter(isNested);
  if (lost) say(`That replaced “${items[current].text.slice(lost[0], lost[1])}” (${lost[2]}). To keep both, press Z and then X, and mark it again.`, false);
}

/** Delete the chosen entity, or those inside the selection, or else the innermost that it touches. */
function remove() {
  const range = selected(), entities = entitiesOf(current);
  let doomed = [chosen];
  if (range && range[0] < range[1]) {
    doomed = entities.filter((entity) => holds(range, entity));
    if (!doomed.length) doomed = [entities.findLast((entity) => overlap(entity, range))];
  }
  if (!doomed[0]) return say("Choose an entity first: click it, or press Tab.");
  change({ entities: entities.filter(lacks(doomed)) });
  show();
  getSelection().collapse(...placeOf(doomed[0][0], false));
}

/** Mark the text as reviewed with these entities, and go on to the next one that is not. */
function accept(entities) {
  if (!entities) return;
  change({ entities, reviewed: typesId });
  const waiting = indices().filter((index) => !isDone(index));
  goTo(waiting.find((index) => index > current) ?? waiting[0] ?? current);
}

/** Accept the labels as they stand. Straight after taking the model's, go back to those of the data. */
function keepMine() {
  const { model, entities } = itemAt(current);
  accept(model && (taken.has(current) ? entities : entitiesOf(current)));
}

function takeTheModels() {
  const index = current;
  accept(itemAt(index).model);
  taken.add(index);
}

function toggleNesting() {
  keep("nest", !(kept.get("nest") ?? hasOverlaps));
  byId("nest").checked = kept.get("nest");
  textBox.focus({ preventScroll: true });
}

const ACTIONS = {
  accept: () => accept(entitiesOf(current)),
  keep: keepMine,
  take: takeTheModels,
  nest: toggleNesting,
  reviewed: () => (change({ reviewed: !isReviewed(current) && typesId }), goTo(current)),
  undo: () => restore(undoable, redoable),
  redo: () => restore(redoable, undoable),
  previous: () => goTo(current - 1),
  next: () => goTo(current + 1),
  remove,
  save,
};
const COMMANDS = {
  enter: "accept", k: "keep", m: "take", r: "reviewed", z: "undo", y: "redo", s: "save",
  x: "nest", b: "previous", n: "next", backspace: "remove", delete: "remove",
};
const MAY_REPEAT = ["previous", "next", "undo", "redo"]; // a key that is held down must not pass unread texts as reviewed

/** Name the key that was pressed. Digits, and letters on a layout that is not Latin, go by their place. */
function keyOf({ key, code }) {
  if (/^Digit\d$/.test(code)) return code.at(-1);
  return (/^Key[A-Z]$/.test(code) && !/^[a-z]$/i.test(key) ? code.at(-1) : key).toLowerCase();
}

/** Act on a key. Return false if it is not one of the page's, so that the browser gets it. */
function press(event) {
  const key = keyOf(event), { shiftKey, altKey, target } = event, control = event.ctrlKey || event.metaKey;
  const isOnText = target === textBox || target === document.body;
  const isOnPosition = target === byId("position"), leaves = ["enter", "escape"].includes(key);
  if (isOnPosition ? !leaves : key === "enter" && !isOnText && target.type !== "checkbox") return false;
  if (isOnPosition) goToTyped();
  else if (/^(arrow\w+|home|end)$/.test(key) && !event.metaKey) move(event.key, shiftKey, altKey || control);
  else if (control && !["z", "y", "s"].includes(key)) return false;
  else if (key === "tab") return isOnText && chooseNext(shiftKey ? -1 : 1);
  else if (key === "escape") (getSelection().removeAllRanges(), choose(null), textBox.focus({ preventScroll: true }));
  else if (event.key === "?") byId("help").open = !byId("help").open;
  else if (key.length === 1 && types[TYPE_KEYS.indexOf(key)]) label(types[TYPE_KEYS.indexOf(key)], shiftKey || altKey);
  else if (altKey || !Object.hasOwn(COMMANDS, key)) return false;
  else if (!event.repeat || MAY_REPEAT.includes(COMMANDS[key])) ACTIONS[key === "z" && shiftKey ? "redo" : COMMANDS[key]]();
  return true;
}

// ---- Starting

document.addEventListener("keydown", (event) => press(event) && event.preventDefault());
// A click on a button must leave the selection and the focus in the text.
document.addEventListener("mousedown", (event) => event.target.closest("button, summary") && event.preventDefault());
for (const id in ACTIONS) byId(id).addEventListener("click", ACTIONS[id]);
for (const [number, type] of types.entries()) {
  const key = TYPE_KEYS[number] ? [element("kbd", {}, TYPE_KEYS[number].toUpperCase()), " "] : [];
  const button = element("button", { onclick: (event) => label(type, event.shiftKey || event.altKey) }, ...key, element("bdi", {}, type));
  colour(button, type);
  byId("types").append(button);
}
textBox.addEventListener("click", ({ target }) => {
  choose(getSelection().isCollapsed ? entityOf.get(target.closest("mark")) ?? null : null);
});
byId("model").addEventListener("click", ({ target }) => {
  const entity = entityOf.get(target.closest("mark"));
  if (entity) add(entity, (other) => !lacks(itemAt(current).model)(other));
});
byId("position").addEventListener("change", goToTyped);
addEventListener("beforeunload", (event) => {
  if (indices().some((index) => isUnsaved(index) || isUnfinished(index))) event.preventDefault();
});
addEventListener("storage", ({ key, newValue }) => { // the same page, in another tab
  recall(key, newValue);
  key === STORAGE_PREFIX + items[current].key ? show() : showProgress();
});

try {
  for (const [key, json] of Object.entries(localStorage)) recall(key, json);
} catch {
  byId("no-storage").hidden = false;
}
keep(`types.${typesId}`, types);
const hasOverlaps = items.some(({ entities, model }) => anyOverlap(entities) || anyOverlap(model ?? []));
byId("nest").checked = kept.get("nest") ?? hasOverlaps;
byId("position").max = items.length;
byId("total").textContent = items.length.toLocaleString("en");
byId("help").open = !indices().some(isReviewed);
goTo(Math.max(0, items.findIndex(({ key }) => key === kept.get("position"))));
