"""A second reader of format 1, written from docs/format.md.

It shares no code with the library, and prefers being plain to being fast. Weights are
`{name: (dtype name, shape, bytes)}`.
"""

import hashlib
import hmac
import json
import math
import re
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import zstandard
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.serialization import load_pem_public_key

CELL = 2 << 20
CHUNK = 4 << 20
STRIP = 131_072
ONES = (1 << 64) - 1
RELATIVE, ABSOLUTE = range(2)
DENSE, NEW_BITS, DIFFERENCES, STEPS = range(4)

DTYPES = {
    name: (bits, lane_bytes, exponent_bits)
    for names, bits, lane_bytes, exponent_bits in [
        ("F4", 4, 1, 0),
        ("F6_E2M3 F6_E3M2", 6, 1, 0),
        ("BOOL U8 I8 F8_E8M0", 8, 1, 0),
        ("F8_E5M2 F8_E5M2FNUZ", 8, 1, 5),
        ("F8_E4M3 F8_E4M3FNUZ", 8, 1, 4),
        ("I16 U16", 16, 2, 0),
        ("F16", 16, 2, 5),
        ("BF16", 16, 2, 8),
        ("I32 U32", 32, 4, 0),
        ("F32", 32, 4, 8),
        ("C64", 64, 4, 8),
        ("F64 I64 U64", 64, 4, 0),
    ]
    for name in names.split()
}


class Refused(Exception):
    """`kind` is CorruptData, UnsupportedFormat, BaseMismatch or TrustError."""

    def __init__(self, kind, reason):
        super().__init__(f"{kind}: {reason}")
        self.kind = kind


def need(condition, reason, kind="CorruptData"):
    if not condition:
        raise Refused(kind, reason)


@contextmanager
def refusing(kind, *errors):
    try:
        yield
    except errors as error:
        raise Refused(kind, repr(error)) from error


def crc_of_byte(crc):
    reflected = int(f"{0xAD93D23594C93659:064b}"[::-1], 2)
    for _ in range(8):
        crc = crc >> 1 ^ (reflected if crc & 1 else 0)
    return crc


CRC_TABLE = [crc_of_byte(byte) for byte in range(256)]


def crc64(data):
    crc = ONES
    for byte in data:
        crc = CRC_TABLE[crc & 255 ^ byte] ^ crc >> 8
    return crc ^ ONES


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def sized(text):
    return varint(len(text.encode())) + text.encode()


def entry(name, dtype, shape):
    return sized(name) + sized(dtype) + b"".join(map(varint, [len(shape), *shape]))


def entries(weights):
    # Code points sort as their UTF-8 bytes do.
    return {name: entry(name, *weights[name][:2]) for name in sorted(weights)}


def digest(weights):
    data = sized("weightpulse digest 1")
    for name, encoded in entries(weights).items():
        data += encoded + crc64(weights[name][2]).to_bytes(8, "little")
    return sha256(data)


def unzstd(frame, size):
    decoder = zstandard.ZstdDecompressor().decompressobj()
    with refusing("CorruptData", zstandard.ZstdError):
        plain = decoder.decompress(frame)
    need(decoder.eof and not decoder.unused_data, "not exactly one zstd frame")
    need(len(plain) == size, "a zstd frame has the wrong size")
    return plain


class Bytes:
    def __init__(self, data):
        self.data, self.at = data, 0

    def left(self):
        return len(self.data) - self.at

    def end(self):
        need(not self.left(), "bytes are left over")

    def take(self, count):
        need(0 <= count <= self.left(), "the data ends early")
        self.at += count
        return self.data[self.at - count : self.at]

    def uint(self, size):
        return int.from_bytes(self.take(size), "little")

    def varint(self):
        value = 0
        for shift in range(0, 64, 7):
            byte = self.uint(1)
            value |= (byte & 127) << shift
            if byte < 128:
                break
        need(byte < 128 and value <= ONES, "a varint exceeds 64 bits")
        return value

    def sized(self):
        return self.take(self.varint())

    def text(self):
        with refusing("CorruptData", UnicodeDecodeError):
            return self.sized().decode()

    def packed(self):
        size = self.varint()
        return Bytes(unzstd(self.sized(), size))


class BitStreams:
    def __init__(self, source):
        self.unary_bits, self.binary_bits = (
            Bytes("".join(f"{byte:08b}"[::-1] for byte in source.sized())) for _ in range(2)
        )
        self.modes = [0, 0]

    def end(self):
        for stream in self.unary_bits, self.binary_bits:
            need(stream.left() < 8 and "1" not in stream.take(stream.left()), "bits are left over")

    def unary(self):
        zeros = 0
        while self.unary_bits.take(1) == "0":
            zeros += 1
        return zeros

    def bits(self, count):
        return int("0" + self.binary_bits.take(count)[::-1], 2)

    def number(self, order=0):
        w = self.unary()
        value = self.bits(order + w - 1) + (1 << order + w - 1) if w else self.bits(order)
        need(value < 1 << 32, "a value exceeds 32 bits")
        return value

    def positions(self, count, places, depth=0):
        need(count <= places, "more gaps than places")
        positions, at = [], -1
        for gap in self.list(count, depth):
            at += gap + 1
            positions.append(at)
        need(at < places, "a gap leads past the last place")
        return positions

    def list(self, length, depth=0):
        values = []
        if length and depth < 3 and self.bits(1):
            values = [0] * length
            positions = self.positions(self.number(), length, depth + 1)
            for at, value in zip(positions, self.list(len(positions), depth + 1), strict=True):
                values[at] = value + 1
        while len(values) < length:
            values += self.run(length - len(values), min(depth, 1))
        need(max(values, default=0) < 1 << 32, "a value exceeds 32 bits")
        return values

    def run(self, left, level):
        length = 64 * self.number() if left > 64 else 0
        need(length < left, "a run is too long")
        length = length or left
        c = self.number()
        self.modes[level] += -((c + 1) // 2) if c % 2 else c // 2
        need(0 <= self.modes[level] <= 32, "a mode is out of range")
        k = self.modes[level] - 1
        if k < 0:
            return [0] * length
        if self.bits(1):
            return [self.number(k) for _ in range(length)]
        return [(self.unary() << k) + self.bits(k) for _ in range(length)]


def read_plane(source, n):
    stored = source.sized()
    return stored if len(stored) == n else unzstd(stored, n)


def read_exponents(source, n):
    top = source.uint(1)
    if top == 0:
        return read_plane(source, n)
    need(n % 2 == 0, "an odd number of paired exponents")
    pairs, outliers = read_plane(source, n // 2), Bytes(source.sized())
    values = [pair & 15 for pair in pairs] + [pair >> 4 for pair in pairs]
    exponents = [(top - value) % 256 if value < 15 else outliers.uint(1) for value in values]
    outliers.end()
    return exponents


def read_planes(source, count, dtype):
    _, width, exponent_bits = DTYPES[dtype]
    rotated, lanes = exponent_bits == 8, []
    for start in range(0, count, STRIP):
        n = min(STRIP, count - start)
        planes = [read_plane(source, n) for _ in range(width - 1)]
        planes.append(read_exponents(source, n) if rotated else read_plane(source, n))
        lanes += [int.from_bytes(lane, "little") for lane in zip(*planes, strict=True)]
    return [lane >> 1 | (lane & 1) << 8 * width - 1 for lane in lanes] if rotated else lanes


def change_listed(source, lanes, dtype, add):
    count, streams = source.varint(), BitStreams(source)
    positions = streams.positions(count, len(lanes))
    streams.end()
    if DTYPES[dtype][0] == 64:
        need({at ^ 1 for at in positions} == set(positions), "half of an element is listed")
    for at, value in zip(positions, read_planes(source, count, dtype), strict=True):
        lanes[at] = (lanes[at] + value) % 256 if add else value


def take_steps(source, lanes, dtype):
    _, width, exponent_bits = DTYPES[dtype]
    sign, mantissa_bits = 1 << 8 * width - 1, 8 * width - 1 - exponent_bits

    def ordered(lane):
        return lane ^ (sign - 1) if lane & sign else lane

    top, streams = source.uint(1), BitStreams(source)
    need(15 <= top < 1 << exponent_bits, "top is out of range")
    classes = [[] for _ in range(16)]
    for at, lane in enumerate(lanes):
        classes[min(max(top - (lane % sign >> mantissa_bits), 0), 15)].append(at)
    n = 0
    for members in classes:
        n = streams.number((n // 2).bit_length())
        changed = [members[place] for place in streams.positions(n, len(members))]
        for at, size in zip(changed, streams.list(n), strict=True):
            step = -(size + 1) if streams.bits(1) else size + 1
            lanes[at] = ordered((ordered(lanes[at]) + step) % (2 * sign))
    streams.end()


def decode_segment(stored, coding, dtype, old):
    if coding == DIFFERENCES:
        dtype = "U8"
    source, width = Bytes(stored), DTYPES[dtype][1]
    if coding == DENSE:
        lanes = read_planes(source, len(old) // width, dtype)
    else:
        lanes = [int.from_bytes(old[at : at + width], "little") for at in range(0, len(old), width)]
        if coding == STEPS:
            take_steps(source, lanes, dtype)
        else:
            change_listed(source, lanes, dtype, add=coding == DIFFERENCES)
    source.end()
    return b"".join(lane.to_bytes(width, "little") for lane in lanes)


def read_segments(layout, dtype, size, codings):
    bits, _, exponent_bits = DTYPES[dtype]
    segments, end, element = [], 0, max(bits // 8, 1)
    for _ in range(layout.varint()):
        start = end + layout.varint()
        end = min((start // CELL + 1) * CELL, size) - layout.varint()
        coding = layout.uint(1)
        need(start < end, "a segment is empty or outside its tensor")
        need(start % element == end % element == 0, "a segment splits an element")
        need(coding in codings and (coding != STEPS or exponent_bits), "a coding is not allowed")
        segments.append((start, end, coding))
    return segments


def read_layout(layout, codings):
    """Returns (name, dtype, shape, size, the name that it is tied to, segments) for each tensor."""
    tensors = []
    while layout.left():
        name, dtype = layout.text(), layout.text()
        shape = tuple(layout.varint() for _ in range(layout.varint()))
        need(not tensors or tensors[-1][0] < name, "names do not rise")
        need(dtype in DTYPES, "an unknown dtype")
        size, rest = divmod(math.prod(shape) * DTYPES[dtype][0], 8)
        need(rest == 0, "a tensor is not whole bytes")
        if tie := layout.varint():
            need(tie <= len(tensors), "a tie leads before the first tensor")
            need(tensors[-tie][1:5] == (dtype, shape, size, None), "a tie to an unfit tensor")
            tensors.append((name, dtype, shape, size, tensors[-tie][0], []))
        else:
            segments = read_segments(layout, dtype, size, codings)
            tensors.append((name, dtype, shape, size, None, segments))
    return tensors


def open_patch(patch):
    """Returns the segments, the index from the layout on, the codec, the base and the target."""
    source = Bytes(patch)
    need(source.take(6) == b"WPULSE", "not a patch")
    need(source.uint(2) == 1, "a patch of another format version", "UnsupportedFormat")
    segments = source.take(source.left() - 16 - Bytes(patch[-16:]).uint(8))
    covered = source.take(source.left() - 8)
    need(crc64(covered) == source.uint(8), "the index fails its CRC")
    index = Bytes(covered[:-8])
    codec, has_base = index.uint(1), index.uint(1)
    need(codec in (RELATIVE, ABSOLUTE) and has_base in (0, 1), "an unknown codec or base flag")
    base = index.take(32).hex() if has_base else None
    target = index.take(32).hex()
    index.varint()
    return Bytes(segments), index, codec, base, target


def apply(patch_bytes, weights=None):
    """Returns the weights that a patch leads to from `weights`. An anchor ignores them."""
    body, index, codec, base, target = open_patch(patch_bytes)
    codings = [DENSE, NEW_BITS, DIFFERENCES, STEPS] if codec == RELATIVE else [DENSE, NEW_BITS]
    tensors = read_layout(index.packed(), codings if base else [DENSE])
    if base:
        need(weights is not None and digest(weights) == base, "not the base", "BaseMismatch")
        listed = {tensor[0]: entry(*tensor[:3]) for tensor in tensors}
        need(listed == entries(weights), "the layout is not that of the base")
    result = {}
    for name, dtype, shape, size, tied_to, segments in tensors:
        if tied_to is not None:
            result[name] = result[tied_to]
            continue
        need(base or sum(end - start for start, end, _ in segments) == size, "an anchor has holes")
        data, crc = bytearray(weights[name][2] if base else size), index.uint(8)
        for start, end, coding in segments:
            stored = body.take(index.varint())
            need(crc64(stored) % (1 << 32) == index.uint(4), "a segment fails its CRC")
            data[start:end] = decode_segment(stored, coding, dtype, data[start:end])
        need(crc64(data) == crc, "a tensor fails its CRC")
        result[name] = dtype, shape, bytes(data)
    index.end()
    body.end()
    need(digest(result) == target, "the result does not have the target digest")
    return result


def unhex(text):
    need(re.fullmatch("([0-9a-f]{2})*", text), "not lower-case hex")
    return bytes.fromhex(text)


class Stream:
    def __init__(self, folder, trust, secret):
        self.folder = folder
        self.trust = trust and load_pem_public_key(Path(trust).read_bytes())
        self.secret = secret and bytes.fromhex(Path(secret).read_text())

    def get(self, key):
        return (self.folder / key).read_bytes()

    def decrypt(self, purpose, salt, chunks):
        need(len(salt) == 16, "a salt is not 16 bytes")
        cipher = AESGCM(hmac.digest(self.secret, b"weightpulse 1 %b " % purpose + salt, "sha256"))
        with refusing("TrustError", InvalidTag):
            return b"".join(
                cipher.decrypt(number.to_bytes(8, "little") + bytes(4), chunk, None)
                for number, chunk in enumerate(chunks)
            )

    def record(self, key, kind):
        data = self.get(key)
        # Every version ends with this line, which tells another version from a damaged one.
        need(data[-65:] == sha256(data[:-65]).encode() + b"\n", "a record fails its checksum")
        version = re.match(rb"weightpulse-record (\d+)\s", data)
        need(version, "not a record")
        need(version[1] in (b"1", b"2"), "a record of another format version", "UnsupportedFormat")
        lines = re.fullmatch(
            rb"(weightpulse-record \d (clear|encrypted)\n(.*)\n)(.*)\n", data[:-65]
        )
        need(lines, "a record is not four valid lines")
        signed, form, body, signer = lines.groups()
        signature = b"" if signer == b"unsigned" else unhex(signer.decode())
        need(signer == b"unsigned" or len(signature) == 96, "a signature has the wrong size")
        if self.trust:
            need(signature[:32] == self.trust.public_bytes_raw(), "no trusted signer", "TrustError")
            with refusing("TrustError", InvalidSignature):
                self.trust.verify(signature[32:], signed)
        need((form == b"encrypted") == bool(self.secret), f"{key} is {form.decode()}", "TrustError")
        if self.secret:
            sealed = unhex(body.decode())
            body = self.decrypt(b"record", sealed[:16], [sealed[16:]])
        fields = json.loads(body)
        need(fields["kind"] == kind, "a record of the wrong kind")
        return fields

    def newest(self, copy, prefix, kind):
        """Returns the newest record of a kind, or None, without relying on a copy that may lag."""
        paths = (self.folder / prefix).glob("[0-9]" * 12)
        keys = sorted(f"{prefix}/{path.name}" for path in paths)
        copied = self.record(copy, kind) if (self.folder / copy).exists() else None
        if copied:
            key = f"{prefix}/{number_of(copied):012}"
            need(key not in keys or self.record(key, kind) == copied, f"{copy} is not a copy")
            need(keys and key <= keys[-1], f"{copy} is ahead of the {prefix}")
        if not keys:
            return None
        fields = self.record(keys[-1], kind)
        need(number_of(fields) == int(keys[-1][-12:]), "a record under another's key")
        need(not copied or copied["stream"] == fields["stream"], f"{copy} is of another stream")
        return fields

    def offered(self):
        """Returns the commit records that are offered, by rising version, and the shortcuts."""
        head = self.newest("head", "versions", "version")
        need(head, "the stream has no version")
        catalog = self.newest("catalog", "catalogs", "catalog")
        catalog = catalog or {"stream": head["stream"], "shortcuts": [], "withdrawals": []}
        need(catalog["stream"] == head["stream"], "the catalog is of another stream")
        oldest = [withdrawal["oldest"] for withdrawal in catalog["withdrawals"]] or [1]
        need(all(a < b for a, b in pairwise(oldest)), "withdrawals do not rise")
        records, previous = {}, ""
        for number in range(oldest[-1], number_of(head) + 1):
            key = f"versions/{number:012}"
            record = self.record(key, "version")
            need(number_of(record) == number, "a record under another's key")
            need(record["stream"] == head["stream"], "a record is of another stream")
            need(record["codec"] in ("relative", "absolute"), "an unknown codec")
            need(record["weights"].get("from", number - 1) == number - 1, "a record skips versions")
            # The record before the oldest that is offered may have been deleted.
            need(record["previous"] == previous or number == oldest[-1] > 1, "the chain is broken")
            records[number], previous = record, sha256(self.get(key))
        return records, catalog["shortcuts"]

    def object(self, fields):
        key = fields["key"]
        need(re.fullmatch("objects/[0-9]{12}-[0-9a-f]{64}", key), "not the key of an object")
        hashed = data = self.get(key)
        need(len(data) == fields["size"], "an object has the wrong size")
        chunks = [data[at : at + CHUNK] for at in range(0, len(data), CHUNK)]
        if len(chunks) > 1:
            hashed = b"".join(hashlib.sha256(chunk).digest() for chunk in chunks)
            need(hashed == self.get(key + ".chunks"), "an object does not match its chunk list")
        need(sha256(hashed) == key[-64:], "an object fails its hash")
        need(("salt" in fields) == bool(self.secret), "only some is encrypted", "TrustError")
        return self.decrypt(b"object", unhex(fields["salt"]), chunks) if self.secret else data

    def attachment(self, fields):
        source = Bytes(self.object(fields))
        content = source.packed()
        source.end()
        need(sha256(content.data)[:32] == fields["content"], "an attachment fails its hash")
        return content

    def patch(self, edge):
        patch = self.object(edge)
        if "parts" in edge:
            sources = [Bytes(data) for data in [patch, *map(self.object, edge["parts"])]]
            runs, patch = sources[0].packed(), b""
            while runs.left():
                source, length = runs.varint(), runs.varint()
                need(source < len(sources) and length, "a run is empty or has no source")
                patch += sources[source].take(length)
            for source in sources:
                source.end()
        need(("from" in edge) == ("base" in edge), "an edge has half a start")
        need(open_patch(patch)[3:] == (edge.get("base"), edge["target"]), "not the edge's patch")
        return patch


def number_of(record):
    return record["generation"] if record["kind"] == "catalog" else record["weights"]["to"]


def route(records, shortcuts, goal, has_start):
    """Returns the fewest edges that lead to version `goal` from an anchor, or from the start."""
    edges = [record["weights"] for record in records.values()] + shortcuts
    routes = {None: [], 0: []} if has_start else {None: []}
    for number, record in records.items():
        usable = [edge for edge in edges if edge["to"] == number and edge.get("from") in routes]
        if not usable and records[min(records)]["weights"].get("from") == 0:
            continue
        need(usable, "a version cannot be reached from an anchor")
        for edge in usable:
            base = (
                records[edge["from"]]["weights"]["target"] if edge.get("from") else edge.get("base")
            )
            digests = base, record["weights"]["target"]
            need((edge.get("base"), edge["target"]) == digests, "an edge has the wrong digests")
        routes[number] = min(([*routes[edge.get("from")], edge] for edge in usable), key=len)
    need(goal in routes, "the stream's start is needed", "NotFound")
    return routes[goal]


def tagged(stream, name):
    """Returns a tag, and the edges that lead to it."""
    tag = stream.record(f"tags/{name}", "tag")
    head = stream.newest("head", "versions", "version")
    need((tag["stream"], tag["tag"]) == (head["stream"], name), "another tag", "TrustError")
    if "move" not in tag:
        return tag, [tag["weights"]]
    table = stream.record(f"moves/{max((stream.folder / 'moves').iterdir()).name}", "moves")
    (listed,) = [each for each in table["tags"] if each["tag"] == name]
    for field in listed.keys() & {"route", "shortcuts"}:
        listed[field] = [table["links"][place] for place in listed[field]]
    need(listed == tag, "a tag is not a copy from the table")
    for edge in tag.get("shortcuts", []):
        stream.patch(edge)
    return tag, tag["route"]


def labelled(stream, step, has_start):
    """Returns the newest offered record with a step, and the edges that lead to it."""
    records, shortcuts = stream.offered()
    numbers = [number for number, record in records.items() if record["step"] == step]
    if not numbers:
        raise LookupError(f"no offered version has step {step}")
    return records[numbers[-1]], route(records, shortcuts, numbers[-1], has_start)


def read_safetensors(path):
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {
        name: (each["dtype"], each["shape"], data[start:][slice(*each["data_offsets"])])
        for name, each in header.items()
    }


def read_stream(folder, version, trust=None, secret=None, start_from=None):
    """Returns the version with a step or a tag. Raises LookupError if no version has the step."""
    stream, weights = Stream(folder, trust, secret), start_from and read_safetensors(start_from)
    # Missing objects, and JSON that lacks a field or has one of another type, end up here.
    damage = FileNotFoundError, AttributeError, KeyError, TypeError, ValueError
    with refusing("CorruptData", *damage):
        if isinstance(version, str):
            record, edges = tagged(stream, version)
        else:
            record, edges = labelled(stream, version, bool(start_from))
        for edge in edges:
            weights = apply(stream.patch(edge), weights)
        tensors = stream.attachment(record["tensors"]).data
        need(tensors == b"".join(entries(weights).values()), "the record lists other tensors")
        if "files" in record:
            files = stream.attachment(record["files"])
            files.sized()
            while files.left():
                files.sized()
                files.sized()
    return weights
