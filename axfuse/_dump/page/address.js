// A place, which is a stage and the item selected in it, as the end of the page's address: #stage=kernels&node=7&kernel=2

function addressOf({ stage, item }) {
  const parts = new URLSearchParams({ stage: data.stages[stage].name });
  if (item?.node) parts.set("node", item.node.id);
  if (item && item.kernel !== null) parts.set("kernel", item.kernel);
  return `#${parts}`;
}

// Whatever this dump does not have is ignored, because the address may come from an earlier one.
function placeAt(address) {
  const parts = new URLSearchParams(address.slice(1));
  const stage = data.stages.findIndex(({ name }) => name === parts.get("stage"));
  if (stage < 0) return { stage: data.first, item: null };
  const [node, kernel] = ["node", "kernel"].map((name) => (parts.get(name) ? Number(parts.get(name)) : undefined));
  return { stage, item: findItem(stage, { node, kernel }) };
}
