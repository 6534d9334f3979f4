/* Times llama.cpp on 2 threads, as dtlua_models.lua times dtlua. llama-cpp builds and runs it.
 *
 *     side GGUF_PREFIX PROMPT_IDS EXPECTED_IDS WORK...
 *
 * A work is "smollm2:token|prefill|perplexity|bytes:FORMAT". A timed one tries each file of its
 * format, with and without flash attention, and reports the fastest.
 */
#include <ggml-cpu.h>
#include <llama.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof(array)[0]))

enum {
    THREADS = 2,
    WINDOW = 512, /* tokens whose perplexity is taken together, and the most that a work reads */
    MOST_IDS = 16 * WINDOW,
    TRIAL_TOKENS = 16,
    TRIALS = 2,
    SAMPLES = 3
};

typedef struct {
    const char *format; /* dtlua's name */
    const char *name;
    enum llama_ftype type;
} File;

static const File FILES[] = {
    {"bfloat16", "BF16", LLAMA_FTYPE_MOSTLY_BF16},
    {"bfloat16", "F16", LLAMA_FTYPE_MOSTLY_F16},
    {"int8", "Q8_0", LLAMA_FTYPE_MOSTLY_Q8_0},
    {"int4", "Q4_0", LLAMA_FTYPE_MOSTLY_Q4_0},
};

typedef struct {
    int count;
    llama_token at[MOST_IDS];
} Ids;

static const char *work;
static const char *prefix;
static Ids prompt;
static Ids expected;
static struct ggml_threadpool *threads;

static void require(bool condition, const char *problem) {
    if (!condition) {
        fprintf(stderr, "llama.cpp: %s %s\n", work, problem);
        exit(1);
    }
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

static void read_ids(char *text, Ids *ids) {
    for (char *word = strtok(text, ","); word && ids->count < MOST_IDS; word = strtok(NULL, ",")) {
        ids->at[ids->count++] = atoi(word);
    }
}

/* With the defaults of llama-quantize, from the converter's file. */
static void quantize(const File *file, const char *path) {
    char source[4096];
    char partial[4096];
    snprintf(source, sizeof source, "%s-BF16.gguf", prefix);
    snprintf(partial, sizeof partial, "%s.partial", prefix);
    llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = file->type;
    require(llama_model_quantize(source, partial, &params) == 0 && rename(partial, path) == 0,
            "cannot quantize the model");
}

static struct llama_model *load(const File *file) {
    char path[4096];
    snprintf(path, sizeof path, "%s-%s.gguf", prefix, file->name);
    if (access(path, F_OK) != 0) {
        quantize(file, path);
    }
    struct llama_model_params params = llama_model_default_params();
    params.load_mode =
        LLAMA_LOAD_MODE_NONE; /* unlike a mapped file, malloc's memory can have huge pages */
    struct llama_model *model = llama_model_load_from_file(path, params);
    require(model, "cannot load the model");
    return model;
}

/* Smaller batches, a float32 cache and weights that are not repacked were all slower. */
static struct llama_context *make_context(struct llama_model *model, bool flash_attention) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = WINDOW;
    params.n_threads = params.n_threads_batch = THREADS;
    params.flash_attn_type =
        flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, params);
    require(context, "cannot make a context");
    llama_attach_threadpool(context, threads, NULL);
    return context;
}

static int vocabulary_size(struct llama_context *context) {
    return llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
}

/* Reads ids from the position `first` on, and makes the logits of the last `outputs` of them. */
static void feed(struct llama_context *context, const llama_token *ids, int count, llama_pos first,
                 int outputs) {
    if (first == 0) {
        llama_memory_clear(llama_get_memory(context), false);
    }
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    for (int i = 0; i < count; i++) {
        llama_pos position = first + i;
        llama_batch_ext_add_token(batch, 0, ids[i]);
        llama_batch_ext_set_pos(batch, i, &position);
        llama_batch_ext_set_output_logits(batch, i, i >= count - outputs);
    }
    require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "failed");
    llama_batch_ext_free(batch);
}

static llama_token likeliest(const float *logits, int count) {
    llama_token best = 0;
    float greatest = logits[0];
    for (int id = 1; id < count; id++) {
        if (logits[id] > greatest) {
            best = id;
            greatest = logits[id];
        }
    }
    return best;
}

static void check_next(struct llama_context *context, int index) {
    llama_token id = likeliest(llama_get_logits_ith(context, -1), vocabulary_size(context));
    require(id == expected.at[index], "gave a wrong id");
}

/* The seconds of the prompt if `tokens` is 0, or else of each of that many tokens after the first.
 */
static double generate(struct llama_context *context, int tokens) {
    int64_t start = ggml_time_us();
    feed(context, prompt.at, prompt.count, 0, 1);
    check_next(context, 0);
    if (tokens > 0) {
        start = ggml_time_us();
    }
    for (int i = 0; i < tokens; i++) {
        feed(context, &expected.at[i], 1, prompt.count + i, 1);
        check_next(context, i + 1);
    }
    return (double)(ggml_time_us() - start) * 1e-6 / (tokens > 0 ? tokens : 1);
}

static void time_fastest(struct llama_model **models, int model_count) {
    struct llama_context *contexts[2 * COUNT(FILES)];
    int count = 2 * model_count;
    for (int way = 0; way < count; way++) {
        contexts[way] = make_context(models[way / 2], way % 2 == 0);
    }
    int tokens = expected.count - 1;
    int best = 0;
    double best_seconds = INFINITY;
    for (int trial = 0; trial < TRIALS * count; trial++) {
        double seconds =
            generate(contexts[trial % count], tokens < TRIAL_TOKENS ? tokens : TRIAL_TOKENS);
        if (seconds < best_seconds) {
            best = trial % count;
            best_seconds = seconds;
        }
    }
    for (int sample = 0; sample < SAMPLES; sample++) {
        printf("sample %s %.9g\n", work, generate(contexts[best], tokens));
    }
    for (int way = 0; way < count; way++) {
        llama_free(contexts[way]);
    }
}

static double cross_entropy(const float *logits, int count, llama_token target) {
    float greatest = logits[likeliest(logits, count)];
    double sum = 0;
    for (int id = 0; id < count; id++) {
        sum += expf(logits[id] - greatest);
    }
    return log(sum) + greatest - logits[target];
}

/* Each window starts with an empty cache, and each of its tokens but the first is scored. */
static double perplexity(struct llama_model *model) {
    struct llama_context *context = make_context(model, true);
    double sum = 0;
    int scored = 0;
    for (const llama_token *ids = prompt.at; ids + WINDOW <= prompt.at + prompt.count;
         ids += WINDOW) {
        feed(context, ids, WINDOW - 1, 0, WINDOW - 1);
        for (int i = 0; i < WINDOW - 1; i++, scored++) {
            sum += cross_entropy(llama_get_logits_ith(context, i), vocabulary_size(context),
                                 ids[i + 1]);
        }
    }
    llama_free(context);
    return exp(sum / scored);
}

static void run_work(void) {
    struct llama_model *models[COUNT(FILES)];
    int count = 0;
    for (const File *file = FILES; file < FILES + COUNT(FILES); file++) {
        if (strstr(work, file->format)) {
            models[count++] = load(file);
        }
    }
    require(count > 0, "names no format");
    if (strstr(work, ":bytes:")) {
        printf("sample %s %.0f\n", work, (double)llama_model_size(models[0]));
    } else if (strstr(work, ":perplexity:")) {
        printf("sample %s %.9g\n", work, perplexity(models[0]));
    } else {
        time_fastest(models, count);
    }
    while (count > 0) {
        llama_model_free(models[--count]);
    }
}

int main(int count, char **words) {
    work = words[0];
    require(count > 4, "needs GGUF_PREFIX PROMPT_IDS EXPECTED_IDS WORK...");
    prefix = words[1];
    read_ids(words[2], &prompt);
    read_ids(words[3], &expected);
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    struct ggml_threadpool_params params = ggml_threadpool_params_default(THREADS);
    params.poll = 100; /* the longest that a thread spins before it sleeps */
    threads = ggml_threadpool_new(&params);
    for (int i = 4; i < count; i++) {
        work = words[i];
        run_work();
    }
    return 0;
}
