/* Recognising the files that people pass by mistake. */
#include "io/foreign.h"

#include <string.h>

#include "base/numbers.h"

/* The start of a file, padded with zeros. */
typedef struct head {
    unsigned char bytes[DT_FOREIGN_LONG_BYTES];
} head;

static unsigned number_at(const head *file, int offset, size_t bytes) {
    unsigned number = 0;
    memcpy(&number, file->bytes + offset, bytes);
    return number;
}

/* ---- Telling a header from data that starts with the same few bytes ---- */

static bool always(const head *file) {
    (void)file;
    return true;
}

static bool is_lfs_pointer(const head *file) {
    return memmem(file->bytes, sizeof file->bytes, "/spec/v1", 8) &&
           memmem(file->bytes, sizeof file->bytes, "\noid sha256:", 12);
}

/* The version that can extract it, the method of compression, and the first member's name. */
static bool is_zip(const head *file) {
    unsigned name_bytes = number_at(file, 26, 2);
    bool sound =
        file->bytes[4] <= 63 && number_at(file, 8, 2) <= 99 && name_bytes > 0 && name_bytes <= 1024;
    for (unsigned i = 30; sound && i < 30 + name_bytes && i < sizeof file->bytes; i++) {
        sound = file->bytes[i] >= ' ';
    }
    return sound;
}

/* The flags, the level of compression, and the operating system. */
static bool is_gzip(const head *file) {
    unsigned level = file->bytes[8];
    unsigned system = file->bytes[9];
    return file->bytes[3] < 32 && (level == 0 || level == 2 || level == 4) &&
           (system < 20 || system == 255);
}

static bool is_bzip2(const head *file) {
    return memcmp(file->bytes + 4, "1AY&SY", 6) == 0;
}

/* The frame's flags say where its first block is, which has one of three types and up to 128 KiB.
 */
static bool is_zstd(const head *file) {
    unsigned flags = file->bytes[4];
    int one_segment = (flags & 0x20) != 0;
    int dictionary_bytes = (1 << (flags & 3)) / 2;
    int size_bytes = flags >> 6 ? 1 << (flags >> 6) : one_segment;
    unsigned block = number_at(file, 5 + !one_segment + dictionary_bytes + size_bytes, 3);
    return !(flags & 0x18) && (block >> 1 & 3) != 3 && block >> 3 > 0 && block >> 3 <= 128 << 10;
}

/* The version, and the size of a block. */
static bool is_lz4(const head *file) {
    return (file->bytes[4] & 0xc2) == 0x40 && (file->bytes[5] & 0xcf) == 0x40;
}

/* The first member's header holds the sum of its own bytes, in octal. */
static bool is_tar(const head *file) {
    unsigned sum = 0;
    unsigned stated = 0;
    for (int i = 0; i < 512; i++) {
        unsigned byte = file->bytes[i];
        bool in_field = i >= 148 && i < 156;
        sum += in_field ? ' ' : byte;
        stated = in_field && byte >= '0' && byte <= '7' ? 8 * stated + byte - '0' : stated;
    }
    return sum == stated;
}

/* ---- The kinds ---- */

#define MAGIC(offset, text) offset, text, sizeof(text) - 1
#define UNPACK "; unpack it first"
#define CONVERT "; convert it in Python"
#define DOWNLOAD "; the download may have failed"

static const struct {
    size_t offset;
    const char *magic;
    size_t magic_bytes;
    bool (*confirm)(const head *); /* NULL if a file of tokens may well start like this */
    const char *kind;
    const char *advice;
} kinds[] = {
    {MAGIC(0, "version https://git-lfs"), is_lfs_pointer, "a Git LFS pointer",
     "; fetch the data with \"git lfs pull\""},
    {MAGIC(0, "PK\x03\x04"), is_zip, "a zip archive, such as a PyTorch checkpoint or an .npz file",
     "; unpack it, or convert it in Python"},
    {MAGIC(0, "\x1f\x8b\x08"), is_gzip, "a gzip file", UNPACK},
    {MAGIC(0, "BZh"), is_bzip2, "a bzip2 file", UNPACK},
    {MAGIC(0, "\3757zXZ\0\0"), always, "an xz file", UNPACK},
    {MAGIC(0, "\x28\xb5\x2f\xfd"), is_zstd, "a Zstandard file", UNPACK},
    {MAGIC(0, "\x04\x22\x4d\x18"), is_lz4, "an LZ4 file", UNPACK},
    {MAGIC(0, "7z\xbc\xaf\x27\x1c\0"), always, "a 7z archive", UNPACK},
    {MAGIC(0, "Rar!\x1a\x07"), always, "a RAR archive", UNPACK},
    {MAGIC(257, "ustar"), is_tar, "a tar archive", UNPACK},
    {MAGIC(0, "PAR1\x15\0\x15"), always, "a Parquet file", CONVERT},
    {MAGIC(0, "PAR1\x15\x04\x15"), always, "a Parquet file", CONVERT},
    {MAGIC(0, "ARROW1\0\0"), always, "an Arrow file", CONVERT},
    {MAGIC(0, "\x89HDF\r\n\x1a\n"), always, "an HDF5 file", ""},
    {MAGIC(0, "\x93NUMPY"), NULL, "an .npy file", ""},
    {MAGIC(0, "GGUF"), NULL, "a GGUF file", ""},
    {MAGIC(0, "<!DOCTYPE"), NULL, "a web page", DOWNLOAD},
    {MAGIC(0, "<!doctype"), NULL, "a web page", DOWNLOAD},
    {MAGIC(0, "<html"), NULL, "a web page", DOWNLOAD},
};

static dt_status refuse_kinds(const char *start, size_t bytes, const char *expected, bool confirm) {
    head file = {{0}};
    memcpy(file.bytes, start, bytes < sizeof file.bytes ? bytes : sizeof file.bytes);
    for (int i = 0; i < DT_COUNT(kinds); i++) {
        if (bytes >= kinds[i].offset + kinds[i].magic_bytes &&
            memcmp(start + kinds[i].offset, kinds[i].magic, kinds[i].magic_bytes) == 0 &&
            (!confirm || (kinds[i].confirm && kinds[i].confirm(&file)))) {
            return dt_bad_file("this is %s, not %s%s", kinds[i].kind, expected, kinds[i].advice);
        }
    }
    return DT_OK;
}

/* The opcode PROTO, a protocol from 2 to 5, and another opcode. */
static bool is_pickle(const char *start, size_t bytes) {
    return bytes >= 3 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5 && start[2] != 0;
}

dt_status dt_refuse_foreign(const char *start, size_t bytes, const char *expected) {
    if (bytes == 0) {
        return dt_bad_file("the file is empty");
    }
    DT_TRY(refuse_kinds(start, bytes, expected, false));
    if (is_pickle(start, bytes)) {
        return dt_bad_file("this is a Python pickle, not %s" CONVERT, expected);
    }
    return DT_OK;
}

/* ---- Kinds whose data may follow a header as it is ---- */

static bool holds(const char *start, size_t bytes, const char *text) {
    return memmem(start, bytes, text, strlen(text)) != NULL;
}

/* A length of 64 bits, then JSON. */
static bool is_surely_safetensors(const char *start, size_t bytes) {
    return bytes > 10 && memcmp(start + 4, "\0\0\0\0{", 5) == 0 &&
           (holds(start, bytes, "\"data_offsets\"") || holds(start, bytes, "\"__metadata__\""));
}

/* From protocol 4 a frame comes first. Before that, these begin a list, a dict, an array, an
 * OrderedDict and PyTorch's old format. */
static bool is_surely_pickle(const char *start, size_t bytes) {
    static const struct {
        size_t offset;
        const char *magic;
        size_t magic_bytes;
    } openings[] = {{MAGIC(2, "]q\0(")},          {MAGIC(2, "}q\0(")},
                    {MAGIC(2, "}q\0X")},          {MAGIC(2, "cnumpy")},
                    {MAGIC(2, "ccollections\n")}, {MAGIC(2, "\x8a\x0al\xfc\x9c")}};
    if (bytes < 16 || !is_pickle(start, bytes)) {
        return false;
    }
    bool found = start[1] >= 4 && start[2] == '\x95' && memcmp(start + 6, "\0\0\0\0\0", 5) == 0 &&
                 start[11] != 0 && strchr("]}(\x8c", start[11]);
    for (int i = 0; i < DT_COUNT(openings); i++) {
        found = found ||
                memcmp(start + openings[i].offset, openings[i].magic, openings[i].magic_bytes) == 0;
    }
    return found;
}

/* A byte-order mark, then at least 16 characters of which nine in ten are ASCII text. */
static bool is_surely_utf16(const char *start, size_t bytes) {
    bool little = bytes >= 34 && memcmp(start, "\xff\xfe", 2) == 0;
    if (!little && (bytes < 34 || memcmp(start, "\xfe\xff", 2) != 0)) {
        return false;
    }
    size_t text = 0;
    for (size_t i = 2; i + 1 < bytes; i += 2) {
        unsigned char low = (unsigned char)start[i + !little];
        text += start[i + little] == 0 && low < 127 && (low >= ' ' || (low >= '\t' && low <= '\r'));
    }
    return 10 * text >= 9 * (bytes / 2 - 1);
}

dt_status dt_refuse_surely_foreign(const char *start, size_t bytes, bool skips_header,
                                   const char *expected) {
    DT_TRY(refuse_kinds(start, bytes, expected, true));
    if (skips_header) {
        return DT_OK;
    }
    if (is_surely_safetensors(start, bytes)) {
        return dt_bad_file("this is a safetensors file, not %s; read its tensor with "
                           "dt.safetensors.open, and write that with dt.npy.save",
                           expected);
    }
    if (is_surely_pickle(start, bytes)) {
        return dt_bad_file("this is a Python pickle, not %s" CONVERT, expected);
    }
    return is_surely_utf16(start, bytes)
               ? dt_bad_file("this is UTF-16 text, not %s; convert it to UTF-8", expected)
               : DT_OK;
}
