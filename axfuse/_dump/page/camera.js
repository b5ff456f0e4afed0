// Which part of the graph is in sight, and the gestures that change it.

const READABLE = 0.85;  // the zoom at which an item is opened

class Camera {
  // (x, y) is the point of the graph in the middle of the canvas. `fitted` is kept in full sight until the user moves.
  x = 0;
  y = 0;
  zoom = 1;
  fitted = null;
  #pointers = new Map();
  #dragging = false;

  constructor(canvas, { onMove, onClick }) {
    Object.assign(this, { canvas, onMove, onClick });
    new ResizeObserver(() => (this.fitted ? this.fit(this.fitted) : onMove())).observe(canvas);
    canvas.addEventListener("wheel", (event) => this.#scroll(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => this.#press(event));
    canvas.addEventListener("pointermove", (event) => this.#drag(event));
    canvas.addEventListener("pointerup", (event) => this.#release(event));
    canvas.addEventListener("pointercancel", (event) => this.#pointers.delete(event.pointerId));
  }

  get sight() {
    const w = this.canvas.clientWidth / this.zoom, h = this.canvas.clientHeight / this.zoom;
    return { x: this.x - w / 2, y: this.y - h / 2, w, h };
  }

  moveTo(x, y, zoom = this.zoom) {
    Object.assign(this, { x, y, zoom: clamp(zoom, 0.002, 4), fitted: null });
    this.onMove();
  }

  centre(item, zoom) {
    this.moveTo(item.x + item.w / 2, item.y + item.h / 2, zoom);
  }

  fit(item) {
    this.centre(item, this.#zoomToFit(item));
    this.fitted = item;
  }

  // Shows an item so that its text can be read. If it is too large for that, `start` is the part to show.
  open(item, start = item) {
    if (this.#zoomToFit(item) < READABLE) this.centre(start, READABLE);
    else this.centre(item, item === start ? Math.max(this.zoom, READABLE) : this.#zoomToFit(item));
  }

  // The point `fixed` stays where it is on the screen.
  zoomBy(factor, fixed = this) {
    const zoom = clamp(this.zoom * factor, 0.002, 4), shrink = this.zoom / zoom;
    this.moveTo(fixed.x + (this.x - fixed.x) * shrink, fixed.y + (this.y - fixed.y) * shrink, zoom);
  }

  #zoomToFit({ w, h }) {
    return Math.min(this.canvas.clientWidth / (w + 40), this.canvas.clientHeight / (h + 40), 1);
  }

  #pointUnder({ offsetX, offsetY }) {
    const { x, y } = this.sight;
    return { x: x + offsetX / this.zoom, y: y + offsetY / this.zoom };
  }

  #scroll(event) {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : event.ctrlKey ? 4 : 1);
    this.zoomBy(Math.exp(-pixels / 500), this.#pointUnder(event));
  }

  #press(event) {
    if (event.button) return;
    this.canvas.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, { offsetX: event.offsetX, offsetY: event.offsetY });
    this.#dragging = this.#pointers.size > 1;
  }

  // One pointer pans. With two, each zooms about the other.
  #drag({ pointerId, offsetX, offsetY }) {
    const before = this.#pointers.get(pointerId), now = { offsetX, offsetY };
    if (!before) return;
    const distance = (a, b) => Math.max(Math.hypot(a.offsetX - b.offsetX, a.offsetY - b.offsetY), 1);
    this.#dragging ||= distance(before, now) > 4;
    if (!this.#dragging) return;
    const other = [...this.#pointers.values()].find((pointer) => pointer !== before);
    this.#pointers.set(pointerId, now);
    if (other) this.zoomBy(distance(now, other) / distance(before, other), this.#pointUnder(other));
    else this.moveTo(this.x - (offsetX - before.offsetX) / this.zoom, this.y - (offsetY - before.offsetY) / this.zoom);
  }

  #release(event) {
    if (this.#pointers.delete(event.pointerId) && !this.#dragging) this.onClick(this.#pointUnder(event));
  }
}
