// One region of the arena on a canvas: time runs across, and offsets down.

const BAND_HEIGHTS = { transient: 300, inputs: 30, outputs: 30 };
const USUAL_BAND_HEIGHT = 84;
const ALIGNMENT = 64;
const REACH = 3; // In pixels: how near the pointer must come to a buffer too small to hit.
const LABEL_HEIGHT = 16;

class Band {
  /** `buffers` own their bytes, and lie in the region. All bands share `time`. */
  constructor(name, { offset, bytes }, buffers, time) {
    Object.assign(this, { buffers, time, persistent: name !== "transient" });
    this.offsets = new View(offset, offset + bytes, ALIGNMENT);
    this.canvas = element("canvas", { role: "img", ariaLabel: `The region of ${name}` });
    this.frame = element("div", { className: "frame", hidden: true });
    this.axis = element("div", { className: "offsets" });
    const style = { height: `${BAND_HEIGHTS[name] ?? USUAL_BAND_HEIGHT}px` };
    const plot = element("div", { className: "plot", style }, this.canvas, this.frame);
    const heading = element("h3", {}, name, note(formatBytes(bytes)));
    this.element = element("div", { className: "band", id: `band-${name}` }, heading, this.axis, plot);
  }

  /** The kernels during which a buffer holds its bytes. */
  life(buffer) {
    return this.persistent ? [this.time.low, this.time.high] : [buffer.first_use, buffer.last_use + 1];
  }

  /** In shares of the canvas: [left, right, top, bottom]. */
  box(buffer) {
    return [
      ...this.time.visible(...this.life(buffer)),
      ...this.offsets.visible(buffer.offset, buffer.offset + buffer.bytes),
    ];
  }

  /** Buffers outside `marked`, if there is such a set, fade. */
  draw(tints, marked) {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    const labelColour = getComputedStyle(this.canvas).color;
    const fill = (left, right, top, bottom, least) =>
      pen.fillRect(
        left * width,
        top * height,
        drawn((right - left) * width, least),
        drawn((bottom - top) * height, least),
      );

    for (const buffer of this.buffers) {
      const [left, right, top, bottom] = this.box(buffer);
      if (left === right || top === bottom) continue;
      const found = marked?.has(buffer);
      const strength = marked && !found ? 0.15 : 1;
      pen.fillStyle = tints[buffer.role];
      pen.globalAlpha = strength * (this.persistent ? (found ? 0.55 : 0.25) : 0.85);
      fill(left, right, top, bottom, found ? 1.5 : this.persistent ? 0 : 0.6);
      pen.globalAlpha = strength;
      for (const use of this.persistent ? buffer.uses : []) {
        const [from, to] = this.time.visible(use, use + 1);
        if (from < to) fill(from, to, top, bottom, 1.5);
      }
      const room = (right - left) * width - 8;
      if ((bottom - top) * height >= LABEL_HEIGHT && room > 0 && pen.measureText(buffer.name).width < room) {
        pen.fillStyle = labelColour;
        pen.fillText(buffer.name, left * width + 4, ((top + bottom) / 2) * height);
      }
    }
    this.drawAxis(Math.max(Math.floor(height / 60), 1));
  }

  drawAxis(steps) {
    const tick = (_, step) => {
      const style = { top: cssShare(step / steps), translate: `0 ${cssShare(-step / steps)}` };
      return element("span", { className: "tick", style }, whole(this.offsets.valueAt(step / steps)));
    };
    this.axis.replaceChildren(...Array.from({ length: steps + 1 }, tick));
  }

  /** Where an event happened, as shares of the canvas. */
  locate({ clientX, clientY }) {
    const { left, top, width, height } = this.canvas.getBoundingClientRect();
    return [clamp((clientX - left) / width, 0, 1), clamp((clientY - top) / height, 0, 1)];
  }

  /** The buffer under a point, or else the nearest within reach. */
  bufferAt(x, y) {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    let [nearest, least] = [null, REACH];
    for (const buffer of this.buffers) {
      const [left, right, top, bottom] = this.box(buffer);
      const distance = Math.max((left - x) * width, (x - right) * width, (top - y) * height, (y - bottom) * height);
      if (distance < least && left < right && top < bottom) [nearest, least] = [buffer, distance];
    }
    return nearest;
  }

  outline([left, right, top, bottom]) {
    const shares = { left, top, width: right - left, height: bottom - top };
    for (const [side, share] of Object.entries(shares)) this.frame.style[side] = cssShare(share);
    this.frame.hidden = false;
  }
}

/** A side's pixels: less a gap that parts neighbours, where there is room for one. */
function drawn(pixels, least) {
  return pixels > 3 ? pixels - 1 : Math.max(pixels, least);
}
