// The review page's texts, and the work on them. view.js and editing.js follow in the same script.
//
// An entity is [start, end, type]. Here its offsets count UTF-16 units, as the browser does, and in the page's content
// and the saved file they count code points.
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
const recount = (spans, convert) =>
  (spans ?? []).map(([start, end, ...rest]) => [convert(start), convert(end), ...rest]);

/** Cut a text into visible characters and into words. In a script without spaces, each character is a word. */
function segment(text) {
  const characters = [],
    words = [];
  let isInWord = false;
  for (const { index, segment: character } of segmenter.segment(text)) {
    if (character === "\xad" && isInWord) continue; // a soft hyphen
    const end = index + character.length,
      isLetter = WORD_LETTER.test(character) && !UNSPACED.test(character);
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
    const item = items[index],
      offsets = unitOffsets(item.text);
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
const kept = new Map(),
  GIVEN = "given";
const undoable = [],
  redoable = [];
const taken = new Set(); // the texts whose last change was to take the model's labels

function keep(key, value) {
  kept.set(key, value);
  const store = () => localStorage.setItem(STORAGE_PREFIX + key, JSON.stringify(value));
  try {
    try {
      store();
    } catch {
      // it is full, so forget what other pages have saved to files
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

const workOn = (index) =>
  kept.get(items[index].key) ?? (items[index].reviewed_types ? { reviewed: GIVEN, saved: true } : {});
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
  const before = [entitiesOf(current), workOn(current).reviewed],
    after = [sorted(entities), reviewed || undefined];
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
  const { text, unlabelled, fields } = items[index],
    offsets = pointOffsets(text);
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
  for (const index of indices().filter(isUnsaved))
    keep(items[index].key, { ...workOn(index), saved: isReviewed(index) });
  showProgress();
  say(`Downloaded ${counted(reviewed.length)} as ${saveAs}.${describeUnfinished()}`);
}
