/* A JSON reader, for graphs. */
#include <stdlib.h>
#include <string.h>

#include "json.h"

enum { DEEPEST_JSON = 32, LONGEST_JSON = 1 << 30 };

/* Strings are decoded where they lie, in a copy of the text that ends with a zero. */
typedef struct Parser {
  char* at;
  TSJson* unused;
  const char* expected; /* set by a failure */
} Parser;

static bool reject(Parser* parser, const char* expected) {
  parser->expected = expected;
  return false;
}

static bool is_among(char c, const char* set) { return c && strchr(set, c); }

static void skip_all(Parser* parser, const char* set) { parser->at += strspn(parser->at, set); }

static bool skip_word(Parser* parser, const char* word) {
  size_t length = 0;
  while (word[length] && word[length] == parser->at[length]) ++length;
  if (!word[length]) parser->at += length;
  return !word[length];
}

static bool skip_token(Parser* parser, const char* token) {
  skip_all(parser, " \t\r\n");
  return skip_word(parser, token);
}

static bool parse_code_unit(Parser* parser, uint32_t* unit) {
  static const char digits[] = "0123456789abcdef";
  *unit = 0;
  for (int i = 0; i < 4; ++i, ++parser->at) {
    char digit = *parser->at >= 'A' && *parser->at <= 'F' ? *parser->at - 'A' + 'a' : *parser->at;
    const char* found = memchr(digits, digit, 16);
    if (!found) return reject(parser, "four hexadecimal digits");
    *unit = *unit << 4 | (uint32_t)(found - digits);
  }
  return true;
}

/* Reads what follows "\u", and writes it as UTF-8. */
static bool parse_code_point(Parser* parser, char** out) {
  uint32_t code, low;
  if (!parse_code_unit(parser, &code)) return false;
  if (code >> 10 == 0xd800 >> 10) {
    bool paired = skip_word(parser, "\\u") && parse_code_unit(parser, &low);
    if (!paired || low >> 10 != 0xdc00 >> 10) return reject(parser, "a low surrogate");
    code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
  } else if (!code || code >> 10 == 0xdc00 >> 10) {
    return reject(parser, "a character that a name can hold");
  }
  static const uint8_t leads[] = {0x00, 0xc0, 0xe0, 0xf0};
  int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  *(*out)++ = (char)(leads[trailing] | code >> 6 * trailing);
  while (trailing--) *(*out)++ = (char)(0x80 | (code >> 6 * trailing & 0x3f));
  return true;
}

/* The opening quote has been read. */
static bool parse_string(Parser* parser, const char** string) {
  static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
  char* out = parser->at;
  *string = out;
  while (!skip_word(parser, "\"")) {
    if ((unsigned char)*parser->at < ' ') return reject(parser, "the end of a string");
    if (skip_word(parser, "\\u")) {
      if (!parse_code_point(parser, &out)) return false;
    } else if (skip_word(parser, "\\")) {
      const char* escape = memchr(escapes, *parser->at, sizeof escapes - 1);
      if (!escape) return reject(parser, "an escape");
      *out++ = meanings[escape - escapes];
      ++parser->at;
    } else {
      *out++ = *parser->at++;
    }
  }
  *out = '\0';
  return true;
}

static bool parse_number(Parser* parser, TSJson* value) {
  enum { MOST_DIGITS = 18 };
  const char* start = parser->at;
  skip_word(parser, "-");
  const char* digits = parser->at;
  skip_all(parser, "0123456789");
  if (parser->at == digits) return reject(parser, "a value");
  if (parser->at - digits <= MOST_DIGITS && !is_among(*parser->at, ".eE")) {
    value->type = TS_JSON_INTEGER;
    value->integer = strtoll(start, NULL, 10);
  }
  if (is_among(*parser->at, ".eE")) skip_all(parser, "0123456789.eE+-");
  return true;
}

static bool parse_value(Parser* parser, TSJson* value, int depth);

/* The opening bracket has been read. */
static bool parse_items(Parser* parser, TSJson* parent, int depth) {
  bool has_keys = parent->type == TS_JSON_OBJECT;
  const char* closing = has_keys ? "}" : "]";
  if (depth > DEEPEST_JSON) return reject(parser, "less nesting");
  if (skip_token(parser, closing)) return true;
  const TSJson** link = &parent->first;
  do {
    TSJson* item = parser->unused++;
    if (has_keys) {
      if (!skip_token(parser, "\"")) return reject(parser, "a key");
      if (!parse_string(parser, &item->key)) return false;
      if (!skip_token(parser, ":")) return reject(parser, "':'");
    }
    if (!parse_value(parser, item, depth + 1)) return false;
    *link = item;
    link = &item->next;
    ++parent->count;
  } while (skip_token(parser, ","));
  return skip_token(parser, closing) || reject(parser, has_keys ? "',' or '}'" : "',' or ']'");
}

static bool parse_value(Parser* parser, TSJson* value, int depth) {
  if (skip_token(parser, "\"")) {
    value->type = TS_JSON_STRING;
    return parse_string(parser, &value->string);
  }
  if (is_among(*parser->at, "[{")) {
    value->type = *parser->at++ == '[' ? TS_JSON_ARRAY : TS_JSON_OBJECT;
    return parse_items(parser, value, depth);
  }
  return skip_word(parser, "true") || skip_word(parser, "false") || skip_word(parser, "null") ||
         parse_number(parser, value);
}

TSJson* ts_parse_json(TSBytes text, TSError* error) {
  /* Each value but the first follows one of these characters. */
  uint64_t values = 1;
  for (size_t i = 0; i < text.size; ++i) values += is_among(((const char*)text.data)[i], ",[{");
  uint64_t bytes = values * sizeof(TSJson) + text.size + 1;
  TSJson* root = text.size < LONGEST_JSON && bytes < SIZE_MAX ? calloc(1, (size_t)bytes) : NULL;
  if (!root) {
    ts_raise(error, "MemoryError", "cannot hold %zu bytes of graph JSON", text.size);
    return NULL;
  }
  char* copy = (char*)(root + values);
  if (text.size) memcpy(copy, text.data, text.size);
  Parser parser = {copy, root + 1, NULL};
  if (parse_value(&parser, root, 0)) {
    skip_all(&parser, " \t\r\n");
    if (parser.at == copy + text.size) return root;
    parser.expected = "the end";
  }
  size_t position = (size_t)(parser.at - copy);
  ts_raise(error, "ValueError", "the graph JSON is %s: expected %s at byte %zu",
           position == text.size ? "cut short" : "malformed", parser.expected, position);
  free(root);
  return NULL;
}

const TSJson* ts_json_member(const TSJson* object, const char* key, TSJsonType type) {
  if (!object || object->type != TS_JSON_OBJECT) return NULL;
  for (const TSJson* member = object->first; member; member = member->next) {
    if (member->type == type && !strcmp(member->key, key)) return member;
  }
  return NULL;
}
