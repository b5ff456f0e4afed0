// The dump, unpacked from what viewer.py wrote.
//
// A stage has a view: boxes for nodes, frames for kernels, and edges. Boxes and frames are both "items", which can be
// selected, and only a box has a node.

const data = JSON.parse(byId("data").textContent);
const stringAt = (number) => data.strings[number];

const nodes = data.nodes.map(([id, names, ...texts]) => {
  const [kind, op, detail, type, order, origin, code] = texts.map(stringAt);
  return { id, names: names.map(stringAt), kind, op, detail, type, order, origin, code };
});

const showsKernels = (stage) => data.stages[stage].name === "kernels";
const kernelText = (number) => `kernel ${number}: ${[...new Set(data.kernels[number].ops)].join(", ")}`;

// Stages that a pass left alone share a view, which is unpacked when it is first needed.
function viewOf(stage) {
  const number = data.stages[stage].view;
  if (typeof data.views[number] === "string") data.views[number] = unpack(JSON.parse(data.views[number]));
  return data.views[number];
}

// The box of a node, or without a node the frame of a kernel. Several kernels may each have a box for one node.
function findItem(stage, { node, kernel }) {
  const { boxes, frames } = viewOf(stage);
  if (node === undefined) return frames.find((frame) => frame.kernel === kernel) ?? null;
  const found = boxes.filter((box) => box.node.id === node);
  return found.find((box) => box.kernel === kernel) ?? found[0] ?? null;
}

function changesOf(stage) {
  const before = viewOf(Math.max(stage - 1, 0)), after = viewOf(stage);
  return {
    added: after.boxes.filter((box) => !before.ids.has(box.node.id)),
    removed: before.boxes.filter((box) => !after.ids.has(box.node.id)),
  };
}

function unpack(packed) {
  const boxes = packed.boxes.map(unpackBox);
  const frames = packed.frames.map(([kernel, x, y, w, h]) => {
    const title = `kernel ${kernel}${data.kernels[kernel].setup ? " (setup)" : ""}`;
    return { title, name: kernelText(kernel), kernel, x, y, w, h };
  });
  const curves = new Map(packed.curves.map(([tail, head, ...points]) => [`${tail} ${head}`, points]));
  const edges = boxes.flatMap((box, head) => box.sources.map((n) => edge(boxes[n], box, curves.get(`${n} ${head}`))));
  const ids = new Set(boxes.map((box) => box.node.id));
  const panels = packed.panels.length > 1 ? packed.panels.map(([x, y, w, h]) => ({ x, y, w, h })) : [];
  return { boxes, frames, panels, edges, ids, x: 0, y: 0, w: packed.size[0], h: packed.size[1] };
}

function unpackBox([number, title, subtitle, operandNumbers, kernel, sources, x, y, w, h]) {
  const node = nodes[number], operands = operandNumbers.map(stringAt);
  const name = [`%${node.id} =`, node.op, operands.join(", "), node.detail].filter(Boolean).join(" ");
  return { node, name, title: stringAt(title), subtitle: stringAt(subtitle), operands, kernel, sources, x, y, w, h };
}

// An edge between two panels has no curve of its own.
function edge(tail, head, curve) {
  const [x0, y0, x1, y1] = [tail.x + tail.w - 12, tail.y + tail.h, head.x + 12, head.y];
  const points = curve ?? [x0, y0, x0 + 120, y0 + 50, x1 - 120, y1 - 50, x1, y1];
  const xs = points.filter((_, at) => at % 2 === 0), ys = points.filter((_, at) => at % 2 === 1);
  const x = Math.min(...xs), y = Math.min(...ys);
  return { tail, head, points, far: !curve, x, y, w: Math.max(...xs) - x, h: Math.max(...ys) - y };
}
