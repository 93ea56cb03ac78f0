// Records zod_schemas.json. Copy this file to a folder with `npm install zod zod-to-json-schema openai`, and run it.
import { zodResponseFormat } from "openai/helpers/zod";
import { z as z4 } from "zod";
import { zodToJsonSchema } from "zod-to-json-schema";
import { z as z3 } from "zod/v3";

const common = (z) => {
  const text = z.string(), digit = z.number().int().min(0).max(9), colour = z.enum(["red", "green"]);
  const tree = z.object({ value: digit, children: z.lazy(() => z.array(tree).max(2)) });
  const tagged = (kind, shape) => z.object({ kind: z.literal(kind), ...shape });
  const formats = "email url uuid cuid cuid2 ulid nanoid emoji base64 base64url jwt date time datetime duration";
  return {
    ...Object.fromEntries(formats.split(" ").map((name) => [name, z.string()[name]()])),
    offset: text.datetime({ offset: true }), startsWith: text.startsWith("a-b "), endsWith: text.endsWith(".txt"),
    includes: text.includes("a/b"), affixes: text.startsWith("a").endsWith("z").max(9), length: text.length(3),
    boundary: text.regex(/\bcat\b/), password: text.regex(/^(?=.*[A-Z])(?=.*\d).{8,}$/), letters: text.regex(/^\p{L}+$/u),
    named: text.regex(/^(?<year>\d{4})\/[^]$/), int: z.number().int(), positive: z.number().positive(),
    cents: z.number().multipleOf(0.01), safe: z.number().safe(), nullable: text.nullable(), nullish: digit.nullish(),
    optional: digit.optional(), defaulted: colour.default("red"), any: z.any(), never: z.never().optional(),
    nonempty: z.array(digit).nonempty(), tuple: z.tuple([text, digit]), rest: z.tuple([text]).rest(digit),
    record: z.record(text, digit), enumRecord: z.record(colour, digit), uuidRecord: z.record(text.uuid(), digit),
    shortKeys: z.record(text.min(1).max(3), digit), union: z.union([text, digit, z.null()]), tree,
    tagged: z.discriminatedUnion("kind", [tagged("a", { a: digit }), tagged("b", { b: text })]),
    intersection: z.intersection(z.object({ a: digit }), z.object({ b: digit })),
    catchall: z.object({ a: text }).catchall(digit), reused: z.object({ a: tree, b: tree.nullable() }),
  };
};
const only4 = (z) => ({
  ...Object.fromEntries("guid uuidv4 uuidv7 ipv4 ipv6 cidrv4 cidrv6 e164 xid ksuid hostname hex mac httpUrl int32 uint32 float32 float64 json file"
    .split(" ").map((name) => [name, z[name]()])),
  hash: z.hash("md5"), lowercase: z.string().lowercase(), template: z.templateLiteral([z.number(), "px"]),
  partialRecord: z.partialRecord(z.enum(["a", "b"]), z.boolean()), numberKeys: z.record(z.number(), z.boolean()),
  looseRecord: z.looseRecord(z.string().regex(/^x_/), z.boolean()), literals: z.literal([1, "a", null]),
  xor: z.xor([z.object({ a: z.string() }), z.object({ b: z.number() })]), xorScalars: z.xor([z.number(), z.int()]),
});
const only3 = (z) => ({
  ip: z.string().ip(), cidr: z.string().cidr(), set: z.set(z.string()), enumSet: z.set(z.enum(["a", "b"])),
  map: z.map(z.string(), z.number()), bigint: z.bigint(), jsDate: z.date(),
});

const strict = (type) => zodResponseFormat(type, "reply").json_schema.schema;
export const versions = [
  ["zod4", z4, only4, { "": z4.toJSONSchema, " draft-7": (type) => z4.toJSONSchema(type, { target: "draft-7", io: "input" }), " strict": strict }],
  ["zod3", z3, only3, { "": zodToJsonSchema, " strict": strict }],
];
const lines = [], seen = new Set();
for (const [version, z, more, converters] of versions) {
  for (const [name, type] of Object.entries({ ...common(z), ...more(z) })) {
    for (const [suffix, convert] of Object.entries(converters)) {
      try {
        const { $schema, ...schema } = convert(z.object({ v: type }));
        const key = JSON.stringify([schema.properties, schema.definitions, schema.$defs]);
        if (!seen.has(key)) lines.push(`"${version} ${name}${suffix}": ${JSON.stringify(schema)}`);
        seen.add(key);
      } catch {} // The converter itself refuses the type.
    }
  }
}
console.log(`{\n${lines.join(",\n")}\n}`);
