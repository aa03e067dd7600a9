"use strict";

const SHOWN = 200;
// A match in a case's output is shown with this many characters on each side.
const CONTEXT = 80;

const query = document.getElementById("query");
const cases = document.getElementById("cases");
const template = document.getElementById("row")?.content;
let lines;

document.addEventListener("click", ({ target }) => {
  if (!target.matches(".command button")) return;
  // Unlike navigator.clipboard, this works on a page served over plain HTTP.
  getSelection().selectAllChildren(target.previousElementSibling);
  if (document.execCommand("copy")) target.textContent = "Copied";
});

// Behind a proxy, only the browser knows the server's address.
function nameRegistry(root) {
  const home = document.querySelector("nav a");
  if (!home) return;
  const address = new URL(home.getAttribute("href"), location.origin + location.pathname).href.replace(/\/$/, "");
  const word = /^[\w:./-]+$/.test(address) ? address : `'${address.replaceAll("'", "%27")}'`;
  for (const slot of root.querySelectorAll(".registry")) slot.textContent = ` --registry ${word}`;
}

async function packedCases() {
  if (cases.dataset.run) {
    const response = await fetch(new URL(`../cases/${cases.dataset.run}`, location.origin + location.pathname));
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    return response.body;
  }
  const text = atob(cases.textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Blob([bytes]).stream();
}

// The cases are unpacked at the first search, so that a million cost nothing to open.
async function unpack() {
  const stream = (await packedCases()).pipeThrough(new DecompressionStream("gzip"));
  const shown = (await new Response(stream).text()).split("\n");
  // The first two fields are a time and a command with a hash, which would match by chance.
  const searched = shown.map((line) => line.slice(line.indexOf("\t", line.indexOf("\t") + 1) + 1).toLowerCase());
  return { shown, searched };
}

function matchIn(output, words) {
  const lower = output.toLowerCase();
  const at = words.map((word) => lower.indexOf(word)).find((found) => found >= 0);
  return at === undefined ? "" : output.slice(Math.max(0, at - CONTEXT), at + CONTEXT);
}

function row(line, words) {
  const [seconds, replay, status, suite, name, why, output] = line.split("\t");
  const made = template.cloneNode(true);
  const cells = made.querySelectorAll("[data-field]");
  const named = `${status} ${suite} ${name} ${why}`.toLowerCase();
  const match = matchIn(output, words.filter((word) => !named.includes(word)));
  [status, suite, name, why, match, `${seconds} s`].forEach((text, at) => (cells[at].textContent = text));
  cells[0].classList.add(JSON.parse(query.dataset.tones)[status]);
  if (cases.dataset.run) made.querySelector("a").href = `../case/${cases.dataset.run}?${new URLSearchParams({ suite, name })}`;
  if (replay) made.querySelector(".command span").textContent = replay;
  else made.querySelector(".command").remove();
  return made;
}

async function search() {
  const tally = document.getElementById("tally");
  try {
    const { shown, searched } = await (lines ??= unpack());
    const words = query.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = words.length ? shown.filter((_, at) => words.every((word) => searched[at].includes(word))) : [];
    document.getElementById("found").replaceChildren(...found.slice(0, SHOWN).map((line) => row(line, words)));
    const cut = found.length > SHOWN ? `; the first ${SHOWN} are shown` : "";
    tally.textContent = words.length ? `${found.length} found${cut}` : "";
  } catch (error) {
    lines = undefined;
    tally.textContent = `The cases cannot be searched: ${error.message}`;
  }
}

async function searchFromAddress() {
  query.value = new URLSearchParams(`words=${location.hash.slice(1)}`).get("words");
  await search();
  query.previousElementSibling.scrollIntoView();
}

nameRegistry(document);
if (query) {
  nameRegistry(template);
  query.addEventListener("input", () => {
    history.replaceState(null, "", `#${encodeURIComponent(query.value)}`);
    search();
  });
  addEventListener("hashchange", searchFromAddress);
  if (location.hash) searchFromAddress();
}
