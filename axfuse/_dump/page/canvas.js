// The graph on a canvas. Only what is in sight is drawn, so a frame costs about the same for any graph.

const INK = "#70757d", FRAME = "#3b6fb6", ADDED = "#15883e", PICKED = "#d6336c", MATCHED = "#ffe95c";
const FULL_TEXT = 0.6, OPS_ONLY = 0.2;  // the least zoom at which a box has both its lines, or just its op
const FEW_EDGES = 1000;  // more are drawn only from close by

class GraphCanvas {
  view = null;
  picked = null;
  added = new Set();
  matched = new Set();
  #waiting = false;

  constructor(canvas, onPick) {
    this.canvas = canvas;
    this.camera = new Camera(canvas, { onMove: () => this.redraw(), onClick: (point) => onPick(this.#itemAt(point)) });
  }

  fit() {
    this.camera.fit(this.view);
  }

  // A kernel that is too large to read at once opens at its first op that computes something.
  open(item) {
    const inside = item.node ? [] : this.view.boxes.filter((box) => box.kernel === item.kernel);
    this.camera.open(item, inside.find((box) => box.node.kind !== "view") ?? inside[0]);
  }

  redraw() {
    if (this.#waiting) return;
    this.#waiting = true;
    requestAnimationFrame(() => {
      this.#waiting = false;
      this.#draw();
    });
  }

  #itemAt({ x, y }) {
    const holds = (item) => x >= item.x && x <= item.x + item.w && y >= item.y && y <= item.y + item.h;
    return this.view.boxes.find(holds) ?? this.view.frames.find(holds) ?? null;
  }

  // Sizes and clears the canvas, and returns a context that draws in the graph's coordinates.
  #pen() {
    const { canvas, camera: { zoom, sight } } = this, ratio = window.devicePixelRatio, pen = canvas.getContext("2d");
    const width = Math.round(canvas.clientWidth * ratio), height = Math.round(canvas.clientHeight * ratio);
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    pen.reset();
    pen.scale(ratio * zoom, ratio * zoom);
    pen.translate(-sight.x, -sight.y);
    return pen;
  }

  #draw() {
    const { view, matched, camera: { zoom, sight } } = this, pen = this.#pen();
    const inSight = ({ x, y, w, h }) => x < sight.x + sight.w && x + w > sight.x && y < sight.y + sight.h && y + h > sight.y;
    const frames = view.frames.filter(inSight), boxes = view.boxes.filter(inSight);
    pen.fillStyle = "#f8f8f6";
    for (const { x, y, w, h } of view.panels.filter(inSight)) pen.fillRect(x - 20, y - 20, w + 40, h + 40);
    for (const frame of frames) this.#drawItem(pen, frame, matched.has(frame) ? "#fffbe0" : "#f3f7fe", FRAME);
    if (zoom > 0.12 || view.edges.length <= FEW_EDGES) this.#drawEdges(pen, view.edges.filter(inSight), INK, 1);
    const own = view.edges.filter((edge) => edge.tail === this.picked || edge.head === this.picked);
    this.#drawEdges(pen, own, PICKED, 2 / Math.min(zoom, 1), true);
    for (const box of boxes) this.#drawItem(pen, box, matched.has(box) ? MATCHED : data.colours[box.node.kind], INK);
    if (zoom < OPS_ONLY) return;
    this.#labelFrames(pen, frames);
    this.#labelBoxes(pen, boxes);
  }

  #drawItem(pen, item, fill, outline) {
    const { x, y, w, h } = item, marked = item === this.picked ? PICKED : this.added.has(item) ? ADDED : null;
    const { zoom } = this.camera;
    if (zoom < 0.1 && item.node) {  // too small for an outline
      const loud = marked ?? (fill === MATCHED ? "#e8a000" : null), spread = loud ? 1 / zoom : 0;
      pen.fillStyle = loud ?? (item.node.kind === "contraction" ? "#b4652a" : "#a5adb8");
      pen.fillRect(x - spread, y - spread, w + 2 * spread, h + 2 * spread);
      return;
    }
    pen.fillStyle = fill;
    pen.strokeStyle = marked ?? outline;
    pen.lineWidth = marked ? Math.max(3, 1.5 / zoom) : Math.max(1, 0.4 / zoom);
    if (zoom < 0.25) {
      pen.fillRect(x, y, w, h);
      pen.strokeRect(x, y, w, h);
      return;
    }
    pen.beginPath();
    pen.roundRect(x, y, w, h, 6);
    pen.fill();
    pen.stroke();
  }

  // An edge to another panel is a stub at each end, until one of its boxes is picked.
  #drawEdges(pen, edges, colour, width, whole = false) {
    pen.strokeStyle = pen.fillStyle = colour;
    pen.lineWidth = width;
    for (const { points, far } of edges) {
      const [x0, y0] = points, [x1, y1] = points.slice(-2);
      pen.beginPath();
      pen.moveTo(x0, y0);
      if (far && !whole) {
        pen.lineTo(x0 + 26, y0 + 10);
        pen.moveTo(x1 - 26, y1 - 10);
        pen.lineTo(x1, y1);
      } else {
        for (let at = 2; at + 6 <= points.length; at += 6) pen.bezierCurveTo(...points.slice(at, at + 6));
      }
      pen.stroke();
      if (this.camera.zoom < 0.35) continue;
      pen.beginPath();
      pen.arc(x1, y1, 3.5, 0, 2 * Math.PI);
      pen.fill();
    }
  }

  // A title slides along the top of a wide frame, to stay in sight.
  #labelFrames(pen, frames) {
    const { zoom, sight } = this.camera, size = clamp(9 / zoom, 12, 20);
    pen.font = `${size}px monospace`;
    pen.fillStyle = FRAME;
    for (const { title, x, y, w } of frames) {
      const left = Math.max(x, Math.min(sight.x, x + w - 12 - pen.measureText(title).width));
      pen.fillText(title, left + 6, y + size * 0.6 + 6, w - 12);
    }
  }

  #labelBoxes(pen, boxes) {
    const write = (textOf, size, baseline, colour) => {
      Object.assign(pen, { font: `${size}px monospace`, fillStyle: colour, textAlign: "center" });
      for (const box of boxes) pen.fillText(textOf(box), box.x + box.w / 2, box.y + baseline, box.w - 6);
    };
    if (this.camera.zoom < FULL_TEXT) {
      const size = Math.min(10 / this.camera.zoom, 30);
      write((box) => box.node.op, size, 19 + size / 3, "#1d2026");
    } else {
      write((box) => box.title, 12, 16, "#1d2026");
      write((box) => box.subtitle, 10, 30, "#50555c");
    }
  }
}
