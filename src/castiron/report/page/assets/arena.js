// The arena's bands, and all that moves them: the pointer, the buttons and the search box.

const FEWEST_KERNELS = 4;
const NEIGHBOUR_KERNELS = 60;
const CARD_GAP = 14;

class Arena {
  constructor(plan) {
    Object.assign(this, { plan, card: byId("spec"), marked: null, matches: [], visited: -1 });
    this.time = new View(0, plan.kernels.length, FEWEST_KERNELS);
    const owners = plan.buffers.filter((each) => each.bytes && !each.alias_of);
    this.bands = Object.entries(plan.regions)
      .filter(([, region]) => region.bytes)
      .map(
        ([name, region]) =>
          new Band(
            name,
            region,
            owners.filter((each) => holds(region, each)),
            this.time,
          ),
      );
    byId("bands").append(...this.bands.map((band) => band.element));

    const roles = new Set(this.bands.flatMap((band) => band.buffers.map((each) => each.role)));
    const keys = [...roles].map((role) => key(role));
    byId("legend").append(...keys);
    const tint = (each) => [each.textContent, getComputedStyle(each).getPropertyValue("--tint")];
    this.tints = Object.fromEntries(keys.map(tint));

    this.bands.forEach((band) => this.followPointer(band));
    this.followControls();
    new ResizeObserver(() => this.redraw()).observe(byId("bands"));
  }

  followControls() {
    const everyView = (change) => () => {
      [this.time, ...this.bands.map((band) => band.offsets)].forEach(change);
      this.moved();
    };
    byId("zoom-in").onclick = everyView((view) => view.zoom(2, 0.5));
    byId("zoom-out").onclick = everyView((view) => view.zoom(0.5, 0.5));
    byId("reset").onclick = everyView((view) => view.reset());
    byId("search").oninput = () => this.search();
    byId("search").onkeydown = (event) => event.key === "Enter" && this.visit(event.shiftKey ? -1 : 1);
  }

  followPointer(band) {
    const { canvas, offsets } = band;
    let drag = null;
    const zoom = (event, factor) => {
      const [x, y] = band.locate(event);
      this.time.zoom(factor, x);
      offsets.zoom(factor, y);
      this.moved();
    };
    canvas.ondblclick = (event) => zoom(event, 3);
    canvas.onwheel = (event) => {
      if (!event.ctrlKey && !event.metaKey) return; // The plain wheel scrolls the page.
      event.preventDefault();
      zoom(event, 2 ** clamp(-event.deltaY / 100, -0.5, 0.5));
    };
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.hover(band, event); // A finger cannot hover.
      drag = { from: band.locate(event), selects: event.shiftKey };
    };
    canvas.onpointermove = (event) => {
      if (!drag) return this.hover(band, event);
      const [[x, y], [fromX, fromY]] = [band.locate(event), drag.from];
      if (drag.selects) {
        this.hideSpec();
        return band.outline([Math.min(x, fromX), Math.max(x, fromX), Math.min(y, fromY), Math.max(y, fromY)]);
      }
      this.time.pan(fromX - x);
      offsets.pan(fromY - y);
      drag.from = [x, y];
      this.moved();
    };
    canvas.onpointerup = (event) => {
      if (!drag?.selects) return;
      const [[x, y], [fromX, fromY]] = [band.locate(event), drag.from];
      if (x !== fromX) this.time.narrow(fromX, x);
      if (y !== fromY) offsets.narrow(fromY, y);
      this.moved();
    };
    canvas.onlostpointercapture = () => (drag = null);
    canvas.onmouseleave = () => this.pinned || this.hideSpec();
  }

  hover(band, event) {
    const buffer = band.bufferAt(...band.locate(event));
    this.hideSpec();
    if (!buffer) return;
    band.outline(band.box(buffer));
    this.showSpec(buffer, event.clientX, event.clientY);
  }

  /** Beside a point of the window, on whichever side has room. */
  showSpec(buffer, x, y) {
    this.card.replaceChildren(...specCard(buffer, this.plan.kernels));
    this.card.hidden = false;
    const beside = (at, size, room) => Math.max(at + CARD_GAP + size < room ? at + CARD_GAP : at - CARD_GAP - size, 0);
    const origin = byId("arena").getBoundingClientRect();
    this.card.style.left = `${beside(x, this.card.offsetWidth, document.documentElement.clientWidth) - origin.left}px`;
    this.card.style.top = `${beside(y, this.card.offsetHeight, innerHeight) - origin.top}px`;
  }

  hideSpec() {
    this.pinned = false;
    for (const each of [this.card, ...this.bands.map((band) => band.frame)]) each.hidden = true;
  }

  search() {
    const [active, fits] = [byId("search").value.trim(), matcher(byId("search"))];
    this.matches = active ? this.plan.buffers.filter((each) => fits(`${each.name} ${each.role} ${each.dtype}`)) : [];
    this.marked = active ? new Set(this.matches.map((each) => each.owner)) : null;
    this.visited = -1;
    byId("matches").value = active && `${whole(this.matches.length)} found`;
    this.moved();
  }

  visit(step) {
    const count = this.matches.length;
    if (!count) return;
    this.visited = this.visited < 0 && step < 0 ? count - 1 : (this.visited + step + count) % count;
    byId("matches").value = `${whole(this.visited + 1)} of ${whole(count)}`;
    this.reveal(this.matches[this.visited]);
  }

  /** Zoom to a buffer, and keep its spec up. One without bytes is shown at its kernel. */
  reveal(buffer) {
    const home = this.bands.find((each) => each.buffers.includes(buffer.owner));
    const band = home ?? this.bands.at(-1);
    const life = buffer.first_use === null ? [0, this.time.high] : [buffer.first_use, buffer.last_use + 1];
    this.time.surround(...life, NEIGHBOUR_KERNELS);
    this.bands.forEach((each) => each.offsets.reset());
    home?.offsets.surround(buffer.offset, buffer.offset + buffer.bytes, 16 * buffer.bytes);
    this.moved();
    band.element.scrollIntoView({ block: "nearest" });
    band.outline(home ? band.box(buffer.owner) : [...this.time.visible(...life), 0, 1]);
    const { left, right, bottom } = band.frame.getBoundingClientRect();
    this.showSpec(buffer, band.persistent ? (left + right) / 2 : right, bottom);
    this.pinned = true;
  }

  moved() {
    this.hideSpec();
    this.redraw();
  }

  /** Once for each frame, however many events ask. */
  redraw() {
    cancelAnimationFrame(this.request);
    this.request = requestAnimationFrame(() => {
      this.bands.forEach((band) => band.draw(this.tints, this.marked));
      this.drawSegments();
      this.drawTimeAxis();
    });
  }

  drawSegments() {
    const labels = this.plan.segments.flatMap(({ name, span }) => {
      const [left, right] = this.time.visible(...span);
      const style = { left: cssShare(left), width: cssShare(right - left) };
      return left < right ? element("span", { style, title: name }, name) : [];
    });
    byId("segments").replaceChildren(...labels);
  }

  drawTimeAxis() {
    const { start, length } = this.time;
    const rough = Math.max((90 * length) / byId("time-axis").clientWidth, 1);
    const unit = 10 ** Math.floor(Math.log10(rough));
    const step = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
    const ticks = [];
    for (let index = Math.ceil(start / step) * step; index < start + length - step / 3; index += step) {
      ticks.push(
        element("span", { className: "tick", style: { left: cssShare(this.time.shareOf(index)) } }, whole(index)),
      );
    }
    byId("time-axis").replaceChildren(...ticks);
  }
}

function holds(region, { offset }) {
  return region.offset <= offset && offset < region.offset + region.bytes;
}
