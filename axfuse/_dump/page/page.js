// Ties the parts together. Every move ends in `show`, which brings them all to one place.

const ZOOM_STEP = 1.4;

let place = { stage: null, item: null };

const graph = new GraphCanvas(byId("graph"), pickInGraph);
const memory = data.memory && new MemoryUse(data.memory, data.kernels.length);
const chart = memory && new MemoryChart(byId("chart"), memory, { onPick: pickInChart, onList: listMemory });
const panel = new Panel(memory, visit);
const search = new Search({ mark: markMatches, visit });

function show({ stage, item }) {
  const isNewStage = stage !== place.stage, isNewView = viewOf(stage) !== graph.view;
  place = { stage, item };
  Object.assign(graph, { view: viewOf(stage), picked: item });
  if (isNewStage) {
    graph.added = new Set(changesOf(stage).added);
    [...byId("stages").children].forEach((button, number) => (button.ariaCurrent = number === stage));
    byId("stages").children[stage].scrollIntoView({ block: "nearest", inline: "nearest" });
    byId("memory").hidden = !showsKernels(stage);
    search.showStage(stage);
  }
  if (isNewView && !item) graph.fit();
  graph.redraw();
  chart?.mark(item);
  panel.show(stage, item);
}

// Shows a place, and adds it to the browser's history.
function go(stage, item) {
  if (stage === place.stage && item === place.item) return;
  show({ stage, item });
  location.hash = addressOf(place);
}

function visit(stage, item) {
  go(stage, item);
  if (item) graph.open(item);
}

function followAddress() {
  if (place.stage !== null && location.hash === addressOf(place)) return;
  show(placeAt(location.hash));
  if (place.item) graph.open(place.item);
}

// A selected node stays selected, if the other stage has it.
function stepTo(stage) {
  if (!data.stages[stage] || stage === place.stage) return;
  const node = place.item?.node;
  visit(stage, node ? findItem(stage, { node: node.id }) : null);
}

function pickInGraph(item) {
  if (graph.camera.zoom < FULL_TEXT) visit(place.stage, item);
  else go(place.stage, item);
}

function pickInChart(wanted) {
  visit(place.stage, findItem(place.stage, wanted));
}

function listMemory() {
  go(place.stage, null);
  byId("at-peak").focus();
  byId("at-peak").scrollIntoView();
}

function markMatches(items) {
  graph.matched = new Set(items);
  graph.redraw();
}

const KEYS = {
  ArrowLeft: () => stepTo(place.stage - 1),
  ArrowRight: () => stepTo(place.stage + 1),
  Escape: () => search.clear() || go(place.stage, null),
  "/": () => byId("search").focus(),
  "+": () => graph.camera.zoomBy(ZOOM_STEP),
  "=": () => graph.camera.zoomBy(ZOOM_STEP),
  "-": () => graph.camera.zoomBy(1 / ZOOM_STEP),
  f: () => graph.fit(),
  d: () => byId("details").focus(),
};

function pressKey(event) {
  const action = KEYS[event.key] ?? KEYS[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  const usesArrowsItself = event.target.matches("#source, #divider");
  if (event.target.matches("#search") || (usesArrowsItself && event.key.startsWith("Arrow"))) return;
  event.preventDefault();
  action();
}

function stageButton({ name, rewrites, view }, stage) {
  const className = view === data.stages[stage - 1]?.view ? "idle" : "";
  const count = stage ? element("span", { title: counted(rewrites, "rewrite") }, String(rewrites)) : "";
  return element("button", { className, onclick: () => stepTo(stage) }, name, count);
}

function legend() {
  const entry = (style, text) => element("div", {}, element("i", { style }), text);
  const kinds = ["leaf", "view", "elementwise", "reduction", "contraction"];
  const fills = kinds.map((kind) => entry(`background: ${data.colours[kind]}`, kind));
  return [...fills, entry(`border: 2px solid ${ADDED}`, "added by this pass")];
}

byId("stages").append(...data.stages.map(stageButton));
byId("legend").append(...legend());
byId("peak").textContent = memory ? `Peak memory: ${byteText(memory.peak)}` : "";
byId("memory").open = !narrowWindow.matches;
byId("zoom-in").onclick = KEYS["+"];
byId("zoom-out").onclick = KEYS["-"];
byId("fit").onclick = KEYS.f;
enableDivider(byId("divider"), byId("panel"));
document.onkeydown = pressKey;
window.onhashchange = followAddress;
followAddress();
