// A buffer's spec, in words.

const MOST_ALIASES = 4;

const shapeText = (extents) => extents.join(" × ") || "scalar";

function lifetime({ first_use: first, last_use: last }) {
  return first === null ? "unused" : first === last ? whole(first) : `${whole(first)}–${whole(last)}`;
}

function aliasText({ alias_of: target, aliases }) {
  if (target) return `of ${target}`;
  const more = aliases.length > MOST_ALIASES ? ` and ${whole(aliases.length - MOST_ALIASES)} more` : "";
  return aliases.length ? `also ${aliases.slice(0, MOST_ALIASES).join(", ")}${more}` : "none";
}

function specCard(buffer, kernels) {
  const { layout, offset, bytes, first_use: first, last_use: last } = buffer;
  const fields = {
    role: key(buffer.role),
    dtype: buffer.dtype,
    shape: shapeText(buffer.symbolic),
    "at most": shapeText(buffer.shape),
    layout: layout ? `panels(${layout.rows}, ${layout.run})` : "row-major",
    offset: offset === null ? "none" : whole(offset),
    bytes: `${whole(bytes)} (${formatBytes(bytes)})`,
    kernels: lifetime(buffer),
    ...(first !== null && { "first use": kernels[first].name, "last use": kernels[last].name }),
    ...(buffer.absorbed_by && { "absorbed by": buffer.absorbed_by }),
    alias: aliasText(buffer),
  };
  const lines = Object.entries(fields).flatMap(([term, value]) => definition(term, value));
  return [element("strong", {}, buffer.name), element("dl", {}, ...lines)];
}
