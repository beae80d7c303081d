// One search, written as a request, as Python, as a command and for curl.
// A search is { file, prompts, examples: [{ name, file, box }], vocabulary, threshold, masks }.

/** The query, and the files by their multipart fields. */
export function request(search) {
  const query = new URLSearchParams(search.prompts.map((each) => ["prompt", each]));
  const fields = new Map([[search.file, "image"]]);
  for (const { name, file, box } of search.examples) {
    if (!fields.has(file)) fields.set(file, `example${fields.size}`);
    query.append("example", `${name}=${fields.get(file)}@${box}`);
  }
  if (search.vocabulary) query.set("vocabulary", search.vocabulary);
  query.set("threshold", search.threshold);
  if (search.masks) query.set("masks", "true");
  return { query, fields };
}

const text = (value) => JSON.stringify(value); // a JSON string is a Python string too
const list = (items) => `[${items.join(", ")}]`;
const word = (value) => (/^[\w./:@,-][\w./:@,=-]*$/.test(value) ? value : `'${value.replaceAll("'", "'\\''")}'`);
const path = ({ name }) => (/^-|^\d+$/.test(name) ? `./${name}` : name); // not an option, and not a camera's number

function python(search, server) {
  let classes = search.prompts.length ? list(search.prompts.map(text)) : "None", imports = "Engine";
  if (search.vocabulary) {
    [classes, imports] = [`Vocabulary.load(${text(server.vocabularies[search.vocabulary])})`, "Engine, Vocabulary"];
  } else if (search.examples.length) {
    const described = new Map(search.prompts.map((each) => [each, [text(each)]]));
    for (const { name, file, box } of search.examples) {
      described.set(name, [...(described.get(name) ?? []), `Example(${text(file.name)}, ${list(box)})`]);
    }
    classes = `{${[...described].map(([name, own]) => `${text(name)}: ${list(own)}`).join(", ")}}`;
    imports = "Engine, Example";
  }
  const options = `threshold=${search.threshold}${search.masks ? ", masks=True" : ""}`;
  return `from runtime import ${imports}

with Engine(${server.bundle ? `${text(server.bundle)}, ` : ""}preset=${text(server.preset)}) as engine:
    found = engine.detect(${text(search.file.name)}, ${classes}, ${options})
print(found)`;
}

function command(search, server) {
  const words = ["ovdet", "detect", path(search.file), ...search.prompts.flatMap((each) => ["-p", each])];
  for (const { name, file, box } of search.examples) words.push("--example", `${name}=${file.name}@${box}`);
  if (search.vocabulary) words.push("--vocabulary", server.vocabularies[search.vocabulary]);
  words.push("--threshold", `${search.threshold}`, ...(search.masks ? ["--masks"] : []), "--preset", server.preset);
  if (server.bundle) words.push("--bundle", server.bundle);
  return words.map(word).join(" ");
}

function curl(search, server) {
  const { query, fields } = request(search);
  const files = [...fields].flatMap(([file, field]) => ["-F", `${field}=@"${path(file).replace(/["\\]/g, "\\$&")}"`]);
  const words = [...files, new URL(`detect?${query}`, document.baseURI).href].map(word).join(" ");
  return `curl ${server.needsToken ? '-H "Authorization: Bearer $OVDET_TOKEN" ' : ""}${words}`;
}

export const snippets = { python, command, curl };
