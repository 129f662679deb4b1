/** The plan, with objects in place of indices, and with each buffer's aliases and the kernels that use its bytes. */
function readPlan() {
  const plan = JSON.parse(byId("data").textContent);
  const { buffers, kernels } = plan;
  for (const buffer of buffers) Object.assign(buffer, { owner: buffers[buffer.owner], aliases: [], uses: [] });
  for (const buffer of buffers) if (buffer.alias_of) buffer.owner.aliases.push(buffer.name);
  kernels.forEach((kernel, index) => {
    Object.assign(kernel, { index, absorbed: kernel.absorbed.map((each) => buffers[each]) });
    for (const owner of new Set(kernel.operands.map((each) => buffers[each].owner))) owner.uses.push(index);
  });
  return plan;
}

function followTheme(arena) {
  const [root, system] = [document.documentElement.style, matchMedia("(prefers-color-scheme: dark)")];
  system.onchange = () => arena.redraw();
  byId("theme").onclick = () => {
    const dark = root.colorScheme ? root.colorScheme === "dark" : system.matches;
    root.colorScheme = dark ? "light" : "dark";
    arena.redraw();
  };
}

function removeSection(id) {
  byId(id).remove();
  document.querySelector(`nav a[href="#${id}"]`).remove();
}

const plan = readPlan();
const arena = new Arena(plan);
followTheme(arena);
showOverview(plan);
if (plan.profile) showProfile(plan.profile);
else removeSection("profile");
if (plan.growth.length) showGrowth(plan.growth);
else removeSection("growth");
showLayers(plan, arena);
showKernels(plan, arena);
