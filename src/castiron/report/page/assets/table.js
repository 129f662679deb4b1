// Tables that build one page of rows at a time, so that their length costs nothing.

const PAGE_ROWS = 20;

const column = (header, cell, className = "") => ({ header, cell, className });
const numberColumn = (header, cell) => column(header, cell, "number");
const wideColumn = (header, cell) => column(header, cell, "wide");

class Table {
  constructor(columns, rows = [], isCurrent = () => false) {
    Object.assign(this, { columns, isCurrent, body: element("tbody", {}), extent: element("span", {}) });
    const headers = columns.map(({ header, className }) => element("th", { className }, header));
    const table = element("table", {}, element("thead", {}, element("tr", {}, ...headers)), this.body);
    this.previous = element("button", { onclick: () => this.turnTo(this.page - 1) }, "Previous");
    this.next = element("button", { onclick: () => this.turnTo(this.page + 1) }, "Next");
    this.number = element("input", { type: "number", min: 1, ariaLabel: "Page" });
    this.number.onchange = () => this.turnTo(Math.round(this.number.value));
    this.pager = element("div", { className: "pager" }, "Page", this.number, this.extent, this.previous, this.next);
    this.element = element("div", {}, element("div", { className: "rows" }, table), this.pager);
    this.show(rows);
  }

  show(rows) {
    this.rows = rows;
    this.turnTo(1);
  }

  turnTo(page) {
    const pages = Math.max(Math.ceil(this.rows.length / PAGE_ROWS), 1);
    this.page = this.number.value = clamp(page, 1, pages);
    const shown = this.rows.slice((this.page - 1) * PAGE_ROWS, this.page * PAGE_ROWS);
    const nothing = element("tr", {}, element("td", { colSpan: this.columns.length }, note("None.")));
    this.body.replaceChildren(...(shown.length ? shown.map((row) => this.line(row)) : [nothing]));
    this.extent.textContent = `of ${whole(pages)} (${whole(this.rows.length)} rows)`;
    this.pager.hidden = pages === 1;
    this.previous.disabled = this.page === 1;
    this.next.disabled = this.page === pages;
  }

  line(row) {
    const cells = this.columns.map(({ cell, className }) => element("td", { className }, cell(row)));
    return element("tr", { className: this.isCurrent(row) ? "current" : "" }, ...cells);
  }
}
