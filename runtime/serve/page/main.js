// Connects the controls to the service. What the user wrote goes into the page as text only.

import { request, snippets } from "./search.js";
import { View, colour } from "./view.js";

const FAINT = 0.01; // a class that was not found is looked for again at this threshold, to show how near it came
const TYPING_MS = 350, SLIDING_MS = 100;

const $ = (id) => document.getElementById(id);
const view = new View($("view"), addExample);
const examples = new Map(); // a row of the list -> { file, box }
let server, photo, token = "", timer, examplesMade = 0;
let answer = null; // { detections, faint }
let searching = false, outdated = false;

function currentSearch() {
  const vocabulary = $("vocabulary").value;
  const prompts = [...new Set($("prompts").value.split("\n").map((line) => line.trim()).filter(Boolean))];
  const named = [...examples].map(([row, each]) => ({ ...each, name: row.querySelector("input").value.trim() || "example" }));
  return {
    file: photo?.file ?? { name: "photo.jpg" },
    prompts: vocabulary ? [] : prompts,
    examples: vocabulary ? [] : named,
    vocabulary,
    threshold: $("threshold").valueAsNumber,
    masks: $("masks").checked,
  };
}

function say(message, isError = false) {
  $("status").textContent = message;
  $("status").classList.toggle("error", isError);
}

async function call(address, options) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(address, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer. Is ovdet serve still running?");
  });
  $("login").hidden = response.status !== 401;
  if (response.status === 401) throw new Error(token ? "That token is wrong." : "This server needs its token.");
  if (response.ok) return response.json();
  throw new Error((await response.json().catch(() => ({}))).detail ?? `The server answered ${response.status}.`);
}

async function connect() {
  try {
    server = { ...(await call("info")), needsToken: Boolean(token) };
  } catch (error) {
    return say(error.message, true);
  }
  const names = Object.keys(server.vocabularies);
  $("server").textContent = `${server.preset} on ${server.backend}`;
  $("vocabulary").replaceChildren(new Option("None", ""), ...names.map((name) => new Option(name, name)));
  $("vocabularies").hidden = !names.length;
  $("by-example").hidden = !server.examples;
  $("masks").disabled = !server.masks;
  $("threshold").value = server.threshold;
  say("");
  changed();
}

/** Searches soon. One request is in flight at a time, and only the answer to the latest settings is shown. */
function changed(delay = 0) {
  outdated = true;
  clearTimeout(timer);
  timer = setTimeout(search, delay);
  render();
  if (photo && server) say("Searching…");
}

async function detect(wanted) {
  const { query, fields } = request(wanted), body = new FormData();
  for (const [file, field] of fields) body.append(field, file);
  return (await call(`detect?${query}`, { method: "POST", body })).detections;
}

const classNames = ({ prompts, examples }) => [...prompts, ...examples.map(({ name }) => name)];

async function search() {
  if (searching || !photo || !server) return;
  clearTimeout(timer);
  [searching, outdated] = [true, false];
  const wanted = currentSearch(), start = performance.now();
  try {
    const detections = await detect(wanted), milliseconds = Math.round(performance.now() - start);
    if (!outdated) {
      const latest = (answer = { detections, faint: [] });
      say(`${detections.length} found in ${wanted.file.name} · ${milliseconds} ms`);
      render();
      if (classNames(wanted).some((name) => !detections.some(({ label }) => label === name))) {
        latest.faint = await detect({ ...wanted, threshold: FAINT, masks: false }).catch(() => []);
      }
    }
  } catch (error) {
    answer = null;
    if (!outdated) say(error.message, true);
  }
  searching = false;
  render();
  if (outdated) search();
}

function render() {
  const wanted = currentSearch(), all = answer?.detections ?? [];
  const kept = all.filter(({ score }) => score >= wanted.threshold);
  $("threshold-value").value = wanted.threshold.toFixed(2);
  $("prompts").disabled = Boolean(wanted.vocabulary);
  if (server) $("code").textContent = snippets[$("languages").querySelector(":checked").value](wanted, server);
  if (photo) view.show(photo.image, kept);

  const labels = new Set([...classNames(wanted), ...kept.map(({ label }) => label)]);
  $("classes").hidden = !answer || !labels.size;
  const table = $("classes").tBodies[0];
  table.replaceChildren();
  for (const label of labels) {
    const own = (each) => each.label === label, best = all.find(own) ?? answer?.faint.find(own);
    const count = kept.filter(own).length;
    const row = table.insertRow(), swatch = document.createElement("i");
    swatch.style.background = count ? colour(best.class_id) : "var(--line)";
    row.classList.toggle("quiet", !count);
    row.insertCell().append(swatch, label);
    row.insertCell().append(count);
    row.insertCell().append(best?.score.toFixed(2) ?? "–");
  }
}

async function open(file) {
  if (!file) return;
  try {
    photo = { file, image: await createImageBitmap(file) };
  } catch {
    return say(`This browser cannot show ${file.name}. Use a JPEG, PNG or WebP photo.`, true);
  }
  answer = null;
  $("invitation").hidden = true;
  $("view").hidden = $("choose").hidden = false;
  changed();
}

function addExample(box) {
  if (!server?.examples) return;
  const row = $("example").content.firstElementChild.cloneNode(true), [thumbnail, name, remove] = row.children;
  const [x1, y1, x2, y2] = box;
  thumbnail.getContext("2d").drawImage(photo.image, x1, y1, x2 - x1, y2 - y1, 0, 0, thumbnail.width, thumbnail.height);
  name.value = `example ${++examplesMade}`;
  name.oninput = () => {
    if (name.value.includes("=")) name.value = name.value.replaceAll("=", ""); // it would end the name in NAME=IMAGE
    changed(TYPING_MS);
  };
  remove.onclick = () => {
    examples.delete(row);
    row.remove();
    changed();
  };
  examples.set(row, { file: photo.file, box });
  $("examples").append(row);
  $("vocabulary").value = "";
  name.select();
  changed();
}

$("prompts").oninput = () => changed(TYPING_MS);
$("vocabulary").onchange = $("masks").onchange = () => changed();
$("threshold").oninput = () => changed(SLIDING_MS);
$("languages").onchange = render;
$("invitation").onclick = $("choose").onclick = () => $("file").click();
$("file").onchange = ({ target }) => {
  open(target.files[0]);
  target.value = "";
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  token = $("token").value.trim();
  connect();
};
$("copy").onclick = async () => {
  getSelection().selectAllChildren($("code"));
  // Browsers offer the clipboard to HTTPS and loopback pages only.
  await (navigator.clipboard?.writeText($("code").textContent) ?? document.execCommand("copy"));
  $("copy").textContent = "Copied";
  setTimeout(() => ($("copy").textContent = "Copy"), 1500);
};
document.onpaste = (event) => {
  if (!event.clipboardData.types.includes("text/plain") || !event.target.matches("input, textarea")) {
    open(event.clipboardData.files[0]); // a spreadsheet's cells come as both text and a picture
  }
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") open(event.dataTransfer.files[0]);
};
connect();
