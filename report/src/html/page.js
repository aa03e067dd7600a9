"use strict";

document.addEventListener("click", ({ target }) => {
  if (!target.matches(".command button")) return;
  // Unlike navigator.clipboard, this works on a page served over plain HTTP.
  getSelection().selectAllChildren(target.previousElementSibling);
  if (document.execCommand("copy")) target.textContent = "Copied";
});

const SHOWN = 200;
const query = document.getElementById("query");
let lines;

// The cases are unpacked at the first search, so that a million cost nothing to open.
async function unpack() {
  const text = atob(document.getElementById("cases").textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const all = await new Response(stream).text();
  return { shown: all.split("\n"), searched: all.toLowerCase().split("\n") };
}

function row(line) {
  const [status, suite, name, seconds, why, replay] = line.split("\t");
  const made = document.getElementById("row").content.cloneNode(true);
  const cells = made.querySelectorAll("[data-field]");
  [status, suite, name, why, replay, `${seconds} s`].forEach((text, at) => (cells[at].textContent = text));
  cells[0].classList.add(JSON.parse(query.dataset.tones)[status]);
  if (!replay) made.querySelector(".command").remove();
  return made;
}

async function search() {
  const { shown, searched } = await (lines ??= unpack());
  const words = query.value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = words.length ? shown.filter((_, at) => words.every((word) => searched[at].includes(word))) : [];
  document.getElementById("found").replaceChildren(...found.slice(0, SHOWN).map(row));
  const cut = found.length > SHOWN ? `; the first ${SHOWN} are shown` : "";
  document.getElementById("tally").textContent = words.length ? `${found.length} found${cut}` : "";
}

query?.addEventListener("input", search);
if (query && location.hash) {
  query.value = decodeURIComponent(location.hash.slice(1));
  search();
}
