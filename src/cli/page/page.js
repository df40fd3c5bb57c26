// Draws the profile in #data. Text from a model reaches the page only as text nodes, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const profile = JSON.parse(byId("data").textContent);
const layers = profile.layers.map((layer, index) => ({ ...layer, index, marks: [], tinted: [] }));
const view = { groups: [], group: null, column: "#", descending: false };

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function styled(element, style) {
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  return element;
}

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const greatest = (items, value) => items.reduce((most, item) => Math.max(most, value(item)), 0);
const percent = (part, whole) => `${whole > 0 ? (100 * part) / whole : 0}%`;
const share = (ms) => `${parseFloat(percent(ms, profile.total_ms)).toFixed(1)}%`;
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const digits = (number) => (number >= 99.95 || number === 0 ? number.toFixed(0) : number.toPrecision(3));
const duration = (ms) => (ms < 1 ? `${digits(ms * 1000)} µs` : ms < 1000 ? `${digits(ms)} ms` : `${digits(ms / 1000)} s`);

const unitPower = (bytes) => Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));

function size(bytes, power = unitPower(bytes)) {
  return `${parseFloat(digits(bytes / 1024 ** power))} ${["bytes", "KiB", "MiB", "GiB"][power]}`;
}

const slowest = greatest(layers, (layer) => layer.ms);
const blocks = layers.flatMap((layer) => layer.scratch.map((block) => ({ ...block, layer })));
const scratchBytes = greatest(blocks, (block) => block.offset + block.bytes);

const swatch = (...text) => make("span", "swatch", ...text);
const bar = (part, whole) => styled(make("span", "bar"), { width: percent(part, whole) });
const blockText = (block) =>
  `${block.is_workspace ? "workspace" : "result"}: ${size(block.bytes)} at ${size(block.offset)}` +
  (block.is_workspace ? "" : `, kept until layer ${block.last_layer}`);

// The node that says most about a layer: one whose name shows it to be of the layer's kind, else the last.
function title(layer) {
  const operators = { MatMul: /matmul|gemm|linear/i, Conv: /conv[^/]*$/i, Window: /pool/i, Attention: /softmax|attention$/i };
  const fits = (name) => operators[layer.kind]?.test(name) ?? name.toLowerCase().includes(layer.kind.toLowerCase());
  return layer.sources.find(fits) ?? layer.sources.at(-1) ?? "added by the builder";
}

function drawSummary() {
  document.title = `${profile.model} · Propfan profile`;
  byId("model").textContent = profile.model;
  for (const [name, value] of [["device", profile.device], ["precision", profile.precision], ...profile.inputs]) {
    byId("facts").append(make("li", "", make("span", "faint", name), value));
  }
  const nodes = new Set(layers.flatMap((layer) => layer.sources)).size;
  const onHost = layers.filter((layer) => layer.on_host).length;
  const figures = [
    ["One run", duration(profile.run_ms), `median of ${count(profile.runs, "run")}`],
    ["Layers", layers.length, `from ${count(nodes, "ONNX node")}${onHost ? `; ${onHost} on the host` : ""}`],
    ["Weights", size(profile.weight_bytes), "shared by all contexts"],
    ["Scratch memory", size(scratchBytes), `${size(sum(blocks, (block) => block.bytes))} without reuse`],
  ];
  for (const [name, figure, note] of figures) {
    byId("figures").append(make("div", "", make("dt", "", name), make("dd", "figure", figure), make("dd", "faint", note)));
  }
  byId("footer").textContent =
    `Made by Propfan ${profile.version}. Layers are timed one by one, so their sum of ${duration(profile.total_ms)} ` +
    "can differ from the time of one run. " +
    `The host takes ${duration(profile.host_ms)} between the layers, and ${duration(profile.plan_ms)} once for each new shape.`;
}

// Round values from 0 to just below `end`, in multiples of `unit`.
function drawAxis(id, side, end, unit, label) {
  const power = 10 ** Math.floor(Math.log10(end / unit / 8));
  const step = [1, 2, 5, 10].map((factor) => factor * power * unit).find((candidate) => end / candidate <= 8);
  for (let tick = 0; tick * step < end * 0.98; ++tick) {
    const text = label(parseFloat((tick * step).toPrecision(6)));
    byId(id).append(styled(make("span", "", text), { [side]: percent(tick * step, end) }));
  }
}

// An element that takes the colour of the layer's group.
function tinted(layer, element) {
  layer.tinted.push(element);
  return element;
}

// A rectangle of a chart, which describes its layer under the pointer and opens it when clicked.
function mark(layer, className, place, note) {
  const element = tinted(layer, styled(make("div", `mark ${className}`), place));
  const tip = byId("tip");
  element.onpointermove = (event) => {
    const heading = styled(swatch(make("b", "", `${layer.index} · ${layer.kind}`)), layer.group.tint);
    tip.replaceChildren(heading, make("div", "", note), make("div", "code", title(layer)), make("div", "detail", layer.detail));
    tip.hidden = false;
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.min(event.clientY + 18, innerHeight - tip.offsetHeight - 4)}px`;
  };
  element.onpointerleave = () => (tip.hidden = true);
  element.onclick = () => reveal(layer);
  layer.marks.push(element);
  return element;
}

function barRow(label, ms, whole, onclick) {
  const figures = [make("span", "number", duration(ms)), make("span", "number faint", share(ms))];
  return Object.assign(make("button", "", label, bar(ms, whole), ...figures), { onclick });
}

function drawTime() {
  let start = 0;
  for (const layer of layers) {
    const place = { left: percent(start, profile.total_ms), width: percent(layer.ms, profile.total_ms) };
    const className = layer.ms > profile.total_ms / 400 ? "wide" : "";
    byId("timeline").append(mark(layer, className, place, `${duration(layer.ms)}, ${share(layer.ms)} of the time`));
    start += layer.ms;
  }
  drawAxis("timeline-axis", "left", profile.total_ms, 1, (ms) => `${ms} ms`);
  for (const layer of [...layers].sort((a, b) => b.ms - a.ms).slice(0, 8)) {
    const label = swatch(make("span", "code", title(layer)), make("span", "detail", ` ${layer.detail}`));
    label.title = `${title(layer)}\n${layer.detail}`;
    byId("slowest").append(tinted(layer, barRow(label, layer.ms, slowest, () => reveal(layer))));
  }
  for (const button of byId("groupings").children) button.onclick = () => groupBy(button.value);
}

// Sums and colours the layers by one of their fields. Groups beyond the palette share its last colour.
function groupBy(field) {
  const groups = [...new Set(layers.map((layer) => layer[field]))]
    .map((name) => ({ name, layers: layers.filter((layer) => layer[field] === name) }))
    .map((group) => ({ ...group, ms: sum(group.layers, (layer) => layer.ms) }))
    .sort((a, b) => b.ms - a.ms);
  groups.forEach((group, rank) => {
    group.tint = { "--tint": `var(--tint-${Math.min(7, rank)})` };
    const label = swatch(group.name, make("span", "faint", ` × ${group.layers.length}`));
    group.button = barRow(label, group.ms, groups[0].ms, () => {
      view.group = view.group === group ? null : group;
      filter();
    });
    styled(group.button, group.tint).title = group.name;
    for (const layer of group.layers) {
      layer.group = group;
      for (const element of layer.tinted) styled(element, group.tint);
    }
  });
  Object.assign(view, { groups, group: null });
  byId("groups").replaceChildren(...groups.map((group) => group.button));
  for (const button of byId("groupings").children) button.setAttribute("aria-pressed", button.value === field);
  filter();
}

function drawMemory() {
  byId("memory-chart").hidden = blocks.length === 0;
  if (blocks.length === 0) {
    byId("memory-note").textContent = "This run needs no scratch memory.";
    return;
  }
  const live = layers.map(() => 0);
  for (const block of blocks) {
    const { layer, offset, bytes } = block;
    for (let index = layer.index; index <= block.last_layer; ++index) live[index] += bytes;
    const place = {
      left: percent(layer.index, layers.length),
      width: percent(block.last_layer + 1 - layer.index, layers.length),
      bottom: percent(offset, scratchBytes),
      height: percent(bytes, scratchBytes),
    };
    byId("memory").append(mark(layer, block.is_workspace ? "workspace" : "", place, blockText(block)));
  }
  const peak = greatest(live, (bytes) => bytes);
  byId("memory-note").textContent =
    "Each block is a tensor at its address in scratch memory, from the layer that writes it to the last that reads it" +
    (blocks.some((block) => block.is_workspace) ? "; hatched ones are a tactic's workspace. " : ". ") +
    `At most ${size(peak)} are in use at once, in layer ${live.indexOf(peak)}.`;
  const power = unitPower(scratchBytes);
  drawAxis("memory-sizes", "bottom", scratchBytes, 1024 ** power, (bytes) => size(bytes, power));
  drawAxis("memory-axis", "left", layers.length, 1, (index) => (index === 0 ? "layer 0" : Number.isInteger(index) ? index : ""));
}

function details(layer) {
  const list = (heading, items) =>
    items.length ? [make("h3", "", heading), make("ul", "code", ...items.map((item) => make("li", "", item)))] : [];
  const cell = make("td", "", ...list("ONNX nodes", layer.sources), ...list("Scratch memory", layer.scratch.map(blockText)));
  if (!cell.hasChildNodes()) cell.append("The builder added this layer; it stands for no ONNX node.");
  cell.colSpan = 5;
  return make("tr", "more", make("td", ""), make("td", ""), cell);
}

function expand(layer, open) {
  layer.more?.remove();
  layer.more = open ? details(layer) : null;
  if (open) layer.row.after(layer.more);
  layer.row.setAttribute("aria-expanded", open);
}

function reveal(layer) {
  if (layer.row.hidden) {
    view.group = null;
    byId("search").value = "";
    filter();
  }
  expand(layer, true);
  layer.row.scrollIntoView({ block: "center" });
}

function layerRow(layer) {
  const others = layer.sources.length > 1 ? ` and ${layer.sources.length - 1} more` : "";
  const row = make(
    "tr",
    "layer",
    make("td", "number faint", layer.index),
    make("td", "", swatch(layer.kind + (layer.on_host ? " (host)" : ""))),
    make("td", "text", make("div", "code", title(layer), make("span", "faint", others)), make("div", "detail", layer.detail)),
    make("td", "", layer.type === "undefined" ? "" : make("span", "type", layer.type)),
    make("td", "tactic", layer.tactic),
    make("td", "number", duration(layer.ms), layer.calls > 1 ? make("div", "faint", count(layer.calls, "call")) : ""),
    make("td", "number", share(layer.ms), bar(layer.ms, slowest)),
  );
  row.tabIndex = 0;
  row.onclick = () => expand(layer, !layer.more);
  row.onkeydown = (event) => void (event.key === "Enter" && row.click());
  return tinted(layer, row);
}

const columns = { "#": "index", Kind: "kind", "ONNX nodes": "title", Precision: "type", Tactic: "tactic", Time: "ms", Share: "ms" };

function sort() {
  const key = columns[view.column];
  const compare = (a, b) => (a[key] > b[key]) - (a[key] < b[key]);
  for (const layer of [...layers].sort((a, b) => (view.descending ? compare(b, a) : compare(a, b)))) {
    byId("layers").append(layer.row, ...(layer.more ? [layer.more] : []));
  }
  for (const cell of byId("columns").children) {
    cell.removeAttribute("aria-sort");
    if (cell.textContent === view.column) cell.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
  }
}

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  for (const layer of layers) {
    const wanted = (view.group ?? layer.group) === layer.group && words.every((word) => layer.text.includes(word));
    layer.row.hidden = !wanted;
    if (!wanted) expand(layer, false);
    for (const element of layer.marks) element.classList.toggle("dim", !wanted);
  }
  for (const group of view.groups) group.button.setAttribute("aria-pressed", group === view.group);
  const shown = layers.filter((layer) => !layer.row.hidden);
  const ms = sum(shown, (layer) => layer.ms);
  byId("shown").textContent =
    shown.length === layers.length ? "" : `${shown.length} of ${layers.length}: ${duration(ms)}, ${share(ms)} of the time`;
}

function drawTable() {
  for (const [name, key] of Object.entries(columns)) {
    const button = make("button", "", name);
    button.onclick = () => {
      view.descending = view.column === name ? !view.descending : key === "ms";
      view.column = name;
      sort();
    };
    byId("columns").append(make("th", key === "ms" || key === "index" ? "number" : "", button));
  }
  for (const layer of layers) {
    layer.title = title(layer);
    layer.text = [layer.kind, layer.detail, layer.type, layer.tactic, ...layer.sources].join("\n").toLowerCase();
    layer.row = layerRow(layer);
    expand(layer, false);
  }
  byId("symbols").hidden = !layers.some((layer) => /\bs\d+\b/.test(layer.detail));
  byId("search").oninput = filter;
  sort();
}

drawSummary();
drawTime();
drawMemory();
drawTable();
groupBy("kind");
