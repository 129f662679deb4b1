/** The part of an axis that shows. A share is a position within that part, from 0 to 1. */
class View {
  constructor(low, high, shortest) {
    Object.assign(this, { low, high, shortest });
    this.reset();
  }

  reset() {
    this.show(this.low, this.high - this.low);
  }

  show(start, length) {
    this.length = this.allowed(length);
    this.start = clamp(start, this.low, this.high - this.length);
  }

  allowed(length) {
    return clamp(length, this.shortest, this.high - this.low);
  }

  /** Centre on a span, with some of its surroundings. */
  surround(start, stop, least = 0) {
    const length = this.allowed(Math.max(5 * (stop - start), least));
    this.show((start + stop - length) / 2, length);
  }

  /** What lies at `share` stays there. */
  zoom(factor, share) {
    const length = this.allowed(this.length / factor);
    this.show(this.valueAt(share) - share * length, length);
  }

  narrow(first, second) {
    this.show(this.valueAt(Math.min(first, second)), Math.abs(second - first) * this.length);
  }

  pan(share) {
    this.show(this.valueAt(share), this.length);
  }

  valueAt(share) {
    return this.start + share * this.length;
  }

  shareOf(value) {
    return (value - this.start) / this.length;
  }

  /** The shares at which a span starts and stops, cut to what shows. */
  visible(start, stop) {
    return [start, stop].map((value) => clamp(this.shareOf(value), 0, 1));
  }
}
