// The sections around the arena.

function showOverview(plan) {
  document.title = `${plan.title} · Castiron plan`;
  byId("title").textContent = plan.title;
  byId("summary").textContent = `For the device ${plan.device}. ${plan.summary}`;
  const figures = {
    arena: formatBytes(plan.total_bytes),
    layers: whole(plan.layers.length),
    kernels: whole(plan.kernels.length),
    buffers: whole(plan.buffers.length),
    "fused away": whole(plan.buffers.filter((each) => each.absorbed_by).length),
    "largest live set": formatBytes(plan.largest_live_set),
  };
  byId("figures").append(...Object.entries(figures).map((figure) => element("div", {}, ...definition(...figure))));
  const sizes = Object.entries(plan.regions).flatMap(([name, { bytes }]) => (bytes ? [[name, bytes]] : []));
  const keys = sizes.map(([name, bytes]) => key(name, `${name} ${formatBytes(bytes)}`));
  byId("to-scale").append(
    bar(Object.fromEntries(sizes), plan.total_bytes),
    element("div", { className: "legend" }, ...keys),
  );
}

function showProfile({ limits, trials }) {
  byId("limits").textContent = limits
    ? `Worst gap first, against the measured ${whole(limits.operations_a_second / 1e9)} Gop/s and ` +
      `${tenths(limits.bytes_a_second / 1e9)} GB/s. Where no limit is worked out, all of a kernel's time counts as lost.`
    : "This device measures no limits, so all of a kernel's time counts as lost.";
  const show = () =>
    byId("trials").replaceChildren(
      ...trials.flatMap((trial) => [
        element("h3", {}, trial.name, note(`${tenths(trial.tokens_a_second)} tokens/s`)),
        gapTable(byId("summed").checked ? trial.kinds : trial.kernels).element,
      ]),
    );
  byId("summed").onchange = show;
  show();
}

function gapTable(gaps) {
  const longest = gaps.reduce((most, gap) => Math.max(most, gap.seconds), 0);
  const milliseconds = (seconds) => (seconds ? thousandths(1e3 * seconds) : "–");
  const share = ({ computing, reading, seconds }) =>
    computing || reading
      ? `${whole((100 * Math.max(computing, reading)) / seconds)}% of ${computing > reading ? "arithmetic" : "bandwidth"}`
      : "–";
  const legend = element("div", { className: "legend" }, key("needed", "at the limit"), key("lost"));
  const columns = [
    column("kernel", (gap) => element("code", {}, gap.name)),
    numberColumn("lost, ms", (gap) => milliseconds(gap.lost)),
    numberColumn("time, ms", (gap) => milliseconds(gap.seconds)),
    numberColumn("arithmetic, ms", (gap) => milliseconds(gap.computing)),
    numberColumn("bandwidth, ms", (gap) => milliseconds(gap.reading)),
    numberColumn("nearer limit", share),
    wideColumn(legend, (gap) => bar({ needed: gap.seconds - gap.lost, lost: gap.lost }, longest)),
  ];
  return new Table(columns, gaps);
}

function showGrowth(curves) {
  const total = (point) => sum(Object.values(point.regions));
  for (const { name, note: remark, points } of curves) {
    const largest = Math.max(...points.map(total));
    const large = Object.keys(points[0].regions).filter((region) =>
      points.some((each) => each.regions[region] > largest / 500),
    );
    const columns = [
      numberColumn(name, (point) => whole(point.size)),
      wideColumn("", (point) => bar(point.regions, largest)),
      numberColumn("total", (point) =>
        element("b", { title: `${whole(total(point))} bytes` }, formatBytes(total(point))),
      ),
      ...large.map((region) => numberColumn(key(region), (point) => formatBytes(point.regions[region]))),
      column("options", (point) => element("code", { className: "note" }, point.options)),
    ];
    const table = new Table(columns, points, (point) => point.current);
    byId("growth").append(element("h3", {}, `With ${name}`, note(remark)), table.element);
  }
}

function showLayers(plan, arena) {
  const groups = [{ layer: null }, ...plan.layers.map((span, layer) => ({ layer, ...span }))];
  let chosen = groups[1] ?? groups[0];
  const ofLayers = (cell) => (group) => (group.layer === null ? "" : cell(group));
  const spanColumns = [
    column("layer", (group) => link(group.layer ?? "global", () => choose(group))),
    numberColumn(
      "start",
      ofLayers((group) => whole(group.layer_start)),
    ),
    numberColumn(
      "end",
      ofLayers((group) => whole(group.layer_end)),
    ),
    numberColumn(
      "size",
      ofLayers((group) => formatBytes(group.layer_end - group.layer_start)),
    ),
  ];
  const spans = new Table(spanColumns, groups, (group) => group === chosen);
  const buffers = new Table([
    column("name", (buffer) => bufferLink(buffer, arena)),
    column("role", (buffer) => key(buffer.role)),
    column("type", (buffer) => `${buffer.dtype} ${shapeText(buffer.shape)}`),
    numberColumn("offset", (buffer) => whole(buffer.offset)),
    numberColumn("size", (buffer) => (buffer.alias_of ? "shared" : formatBytes(buffer.bytes))),
    numberColumn("kernels", lifetime),
  ]);
  const heading = element("h3", {});

  function choose(group) {
    chosen = group;
    heading.textContent = group.layer === null ? "Global buffers" : `Buffers of layer ${group.layer}`;
    const placed = plan.buffers.filter((each) => each.layer === group.layer && each.offset !== null);
    const listed = placed.filter((each) => byId("aliases").checked || !each.alias_of);
    buffers.show(listed.sort((first, second) => first.offset - second.offset));
    spans.turnTo(spans.page);
  }

  byId("layer-spans").append(element("h3", {}, "Weights of each layer"), spans.element);
  byId("layer-buffers").append(heading, buffers.element);
  byId("aliases").onchange = () => choose(chosen);
  choose(chosen);
}

function showKernels(plan, arena) {
  const list = (items) => element("div", { className: "list" }, ...items);
  const segment = ({ index }) => plan.segments.find(({ span }) => index < span[1]).name;
  const operation = ([name, count]) =>
    element("span", { className: "operation" }, count > 1 ? `${name} ×${count}` : name);
  const columns = [
    numberColumn("index", (kernel) => whole(kernel.index)),
    column("segment", segment),
    column("name", (kernel) =>
      bufferLink(
        plan.buffers.find((each) => each.name === kernel.name),
        arena,
      ),
    ),
    wideColumn("operations", (kernel) => list(runs(kernel.operations).map(operation))),
    wideColumn("absorbed", (kernel) => list(kernel.absorbed.map((buffer) => bufferLink(buffer, arena)))),
  ];
  const table = new Table(columns);
  const words = (kernel) => [kernel.name, ...kernel.operations, ...kernel.absorbed.map((each) => each.name)];
  const [search, choice] = [byId("kernel-search"), byId("segment")];
  const filter = () => {
    const [fits, span] = [matcher(search), plan.segments.find(({ name }) => name === choice.value)?.span ?? []];
    table.show(plan.kernels.slice(...span).filter((kernel) => fits(words(kernel).join(" "))));
  };
  choice.append(...plan.segments.map(({ name }) => element("option", { selected: name === "step" }, name)));
  choice.hidden = plan.segments.length === 1;
  search.oninput = choice.onchange = filter;
  filter();
  byId("kernel-list").append(table.element);
}

function bufferLink(buffer, arena) {
  return link(buffer.name, () => arena.reveal(buffer));
}

/** [value, count] for each run of equal neighbours. */
function runs(values) {
  const found = [];
  for (const value of values) {
    if (found.at(-1)?.[0] === value) found.at(-1)[1]++;
    else found.push([value, 1]);
  }
  return found;
}
