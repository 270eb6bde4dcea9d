/* A fixed table from text to numbers. A lookup in a dict follows four pointers, which cold caches make slow.
 *
 * Text is told apart by its group, too. A word takes whole entries: its header, and then its characters.
 */

typedef struct {
    int32_t group, size, value, next; /* `next` leads to another word of the same bucket, unless it is 0 */
} Word;

typedef struct {
    int32_t *buckets; /* each one's first word */
    Word *words;
    int bits;
} Lexicon;

static inline Word word_of(int group, PyObject *text)
{
    const Py_ssize_t size = PyUnicode_GET_LENGTH(text) * PyUnicode_KIND(text);
    return (Word){.group = 8 * group + PyUnicode_KIND(text), .size = size < INT32_MAX ? (int32_t)size : INT32_MAX};
}

static inline uint64_t eight_at(const unsigned char *bytes)
{
    uint64_t eight;
    memcpy(&eight, bytes, sizeof eight);
    return eight;
}

static inline int32_t *bucket_of(const Lexicon *lexicon, Word word, const unsigned char *bytes)
{
    const uint64_t odd = 0x9e3779b97f4a7c15;
    uint64_t hash = word.group * odd;
    if (word.size < 8)
        for (int i = 0; i < word.size; i++) hash = (hash + bytes[i]) * odd;
    for (int i = 0; word.size >= 8 && i < word.size; i += 8)
        hash = ((hash ^ hash >> 32) + eight_at(bytes + (i < word.size - 8 ? i : word.size - 8))) * odd;
    return lexicon->buckets + ((hash ^ hash >> 32) * odd >> (64 - lexicon->bits));
}

/* The value of `text`, or -1 if it has none or is not exactly a str. */
static inline int lexicon_find(const Lexicon *lexicon, int group, PyObject *text)
{
    if (!PyUnicode_CheckExact(text) || !PyUnicode_IS_COMPACT(text)) return -1;
    const Word wanted = word_of(group, text);
    const unsigned char *bytes = PyUnicode_DATA(text);
    for (int32_t at = *bucket_of(lexicon, wanted, bytes); at; at = lexicon->words[at].next) {
        const Word *word = lexicon->words + at;
        if (word->group != wanted.group || word->size != wanted.size) continue;
        const unsigned char *own = (const unsigned char *)(word + 1);
        uint64_t differ = 0;
        int i = 0;
        for (; i + 8 <= wanted.size; i += 8) differ |= eight_at(own + i) ^ eight_at(bytes + i);
        if (i) differ |= eight_at(own + wanted.size - 8) ^ eight_at(bytes + wanted.size - 8);
        else for (; i < wanted.size; i++) differ |= own[i] ^ bytes[i];
        if (!differ) return word->value;
    }
    return -1;
}

/* From a list with a dict for each group. Returns its bytes, and fills `memory` unless that is null. */
static size_t lexicon_build(Lexicon *lexicon, PyObject *groups, void *memory)
{
    size_t count = 0, used = 1;
    for (Py_ssize_t group = 0; group < PyList_Size(groups); group++)
        count += PyDict_Size(PyList_GET_ITEM(groups, group));
    for (lexicon->bits = 4; (size_t)1 << lexicon->bits < 4 * count;) lexicon->bits++;
    const size_t bucket_bytes = sizeof(int32_t) << lexicon->bits;
    if (memory) {
        lexicon->buckets = memset(memory, 0, bucket_bytes);
        lexicon->words = (Word *)((char *)memory + bucket_bytes);
    }
    for (Py_ssize_t group = 0; group < PyList_Size(groups); group++) {
        PyObject *text, *value;
        for (Py_ssize_t position = 0; PyDict_Next(PyList_GET_ITEM(groups, group), &position, &text, &value);) {
            if (!PyUnicode_Check(text) || PyUnicode_GetLength(text) < 0) continue;
            Word word = word_of((int)group, text);
            if (memory) {
                int32_t *bucket = bucket_of(lexicon, word, PyUnicode_DATA(text));
                word.value = PyLong_AsLong(value), word.next = *bucket, *bucket = (int32_t)used;
                lexicon->words[used] = word;
                memcpy(lexicon->words + used + 1, PyUnicode_DATA(text), word.size);
            }
            used += 1 + (word.size + sizeof word - 1) / sizeof word;
        }
    }
    return bucket_bytes + used * sizeof(Word);
}
