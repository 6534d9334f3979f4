/* Running an expression while it is read, by recursive descent. */
#include "dispatch/expression.h"

typedef struct reader {
    const char *at;
    dt_chain chain;
    dt_names names;
    bool skipping; /* in the branch of a ?: that does not run */
} reader;

typedef struct value {
    dt_operand operand;
    bool temporary; /* it has no name, so its first use is its last */
} value;

/* ---- Reading ---- */

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static size_t name_length(const char *text) {
    size_t length = 0;
    while ((text[length] >= 'a' && text[length] <= 'z') || text[length] == '_' ||
           (length > 0 && is_digit(text[length]))) {
        length++;
    }
    return length;
}

static bool same_name(const char *a, const char *b) {
    return *a == *b && name_length(a) == name_length(b) && strncmp(a, b, name_length(a)) == 0;
}

static void advance(reader *r, size_t count) {
    r->at += count;
    while (*r->at == ' ') {
        r->at++;
    }
}

static bool accept(reader *r, char sign) {
    bool found = *r->at == sign;
    advance(r, found);
    return found;
}

static value fail(reader *r, const char *needed) {
    if (r->chain.status == DT_OK) {
        r->chain.status = dt_invalid("its expression needs %s at \"%s\"", needed, r->at);
    }
    return (value){0};
}

static void expect(reader *r, char sign) {
    if (!accept(r, sign)) {
        fail(r, (char[]){sign, 0});
    }
}

/* Not strtod, which follows the script's locale. Up to 15 digits are rounded correctly. */
static value read_number(reader *r) {
    int64_t digits = 0;
    long exponent = 0;
    bool real = false;
    for (; is_digit(*r->at) || *r->at == '.'; r->at++) {
        exponent -= real;
        real |= *r->at == '.';
        digits = *r->at == '.' ? digits : 10 * digits + (*r->at - '0');
    }
    if (*r->at == 'e') {
        exponent += strtol(r->at + 1, (char **)&r->at, 10);
        real = true;
    }
    advance(r, 0);
    double scale = pow(10, fabs((double)exponent));
    double number = exponent < 0 ? (double)digits / scale : (double)digits * scale;
    return (value){.operand = real ? dt_number(number) : dt_whole(digits)};
}

/* ---- Running ---- */

static dt_operand truth(bool holds) {
    return (dt_operand){.scalar = {DT_KIND_BOOL, .integer = holds}};
}

static value run(reader *r, const char *op, const value *arguments, int count) {
    dt_operand operands[DT_MAX_PARAMETERS];
    if (r->skipping) {
        return (value){0};
    }
    for (int i = 0; i < count; i++) {
        operands[i] = arguments[i].operand;
    }
    dt_operand result =
        dt_chain_run(&r->chain, op, (dt_call){.count = count, .arguments = operands}, NULL);
    for (int i = 0; i < count; i++) {
        if (arguments[i].temporary) {
            dt_chain_drop(&r->chain, operands[i]);
        }
    }
    return (value){result, true};
}

enum {
    UNARY_LEVEL = 6
};

/* X(op, signs, level, its value for two numbers). Longer signs come before their prefixes. */
#define OPERATORS(X)                                \
    X(logical_or, "|", 1, truth(a != 0 || b != 0))  \
    X(logical_and, "&", 2, truth(a != 0 && b != 0)) \
    X(eq, "==", 3, truth(a == b))                   \
    X(ne, "!=", 3, truth(a != b))                   \
    X(le, "<=", 3, truth(a <= b))                   \
    X(ge, ">=", 3, truth(a >= b))                   \
    X(lt, "<", 3, truth(a < b))                     \
    X(gt, ">", 3, truth(a > b))                     \
    X(add, "+", 4, dt_number(a + b))                \
    X(sub, "-", 4, dt_number(a - b))                \
    X(mul, "*", 5, dt_number((a) * (b)))            \
    X(div, "/", 5, dt_number(a / b))                \
    X(pow, "^", UNARY_LEVEL + 1, dt_number(pow(a, b)))

#define DEFINE_FOLD(op, signs, level, number)         \
    static dt_operand fold_##op(double a, double b) { \
        return number;                                \
    }
OPERATORS(DEFINE_FOLD)

typedef struct infix {
    const char *op;
    char signs[3];
    int level;
    dt_operand (*fold)(double a, double b);
} infix;

#define INFIX(op, signs, level, number) {#op, signs, level, fold_##op},
static const infix operators[] = {OPERATORS(INFIX)};

static const infix *next_operator(const reader *r) {
    for (const infix *o = operators; o < operators + DT_COUNT(operators); o++) {
        if (r->at[0] == o->signs[0] && (!o->signs[1] || r->at[1] == o->signs[1])) {
            return o;
        }
    }
    return NULL;
}

static value apply(reader *r, const infix *o, value a, value b) {
    if (a.operand.tensor || b.operand.tensor) {
        return run(r, o->op, (value[]){a, b}, 2);
    }
    return (value){.operand =
                       o->fold(dt_scalar_real(a.operand.scalar), dt_scalar_real(b.operand.scalar))};
}

static value negate(reader *r, value a) {
    if (a.operand.tensor) {
        return run(r, "neg", &a, 1);
    }
    a.operand.scalar.integer = -a.operand.scalar.integer;
    a.operand.scalar.real = -a.operand.scalar.real;
    return a;
}

static value invert(reader *r, value a) {
    return a.operand.tensor ? run(r, "logical_not", &a, 1)
                            : (value){.operand = truth(dt_scalar_real(a.operand.scalar) == 0)};
}

/* ---- The grammar ---- */

static value read_choice(reader *r);

static value look_up(reader *r, const char *name) {
    static const struct {
        const char *name;
        double number;
    } constants[] = {{"pi", M_PI}, {"ln2", M_LN2}, {"inf", INFINITY}, {"nan", NAN}};
    for (int i = r->names.count - 1; i >= 0; i--) {
        if (same_name(name, r->names.entries[i].name)) {
            return (value){.operand = r->names.entries[i].value};
        }
    }
    for (int i = 0; i < DT_COUNT(constants); i++) {
        if (same_name(name, constants[i].name)) {
            return (value){.operand = dt_number(constants[i].number)};
        }
    }
    return same_name(name, "none") ? (value){.operand = dt_none()} : fail(r, "a known name");
}

static value read_call(reader *r, const char *name) {
    value arguments[DT_MAX_PARAMETERS];
    int64_t entries[DT_MAX_PARAMETERS];
    int count = 0;
    do {
        bool is_list = accept(r, '[');
        arguments[count] = read_choice(r);
        if (is_list) {
            entries[count] = arguments[count].operand.scalar.integer;
            arguments[count].operand = dt_list(1, &entries[count]);
            expect(r, ']');
        }
    } while (++count < DT_MAX_PARAMETERS && accept(r, ','));
    expect(r, ')');
    if (same_name(name, "given")) {
        return (value){.operand = truth(dt_is_given(&arguments->operand))};
    }
    if (same_name(name, "detach")) {
        return (value){.operand = dt_chain_detach(&r->chain, arguments->operand)};
    }
    char op[64] = "";
    memcpy(op, name, name_length(name) % sizeof op);
    return run(r, op, arguments, count);
}

/* An operand, with the operators after it that are of this level or tighter. */
static value read_terms(reader *r, int level) {
    const char *name = r->at;
    value left;
    if (accept(r, '-')) {
        left = negate(r, read_terms(r, UNARY_LEVEL));
    } else if (accept(r, '!')) {
        left = invert(r, read_terms(r, UNARY_LEVEL));
    } else if (accept(r, '(')) {
        left = read_choice(r);
        expect(r, ')');
    } else if (is_digit(*r->at)) {
        left = read_number(r);
    } else {
        advance(r, name_length(name));
        left = accept(r, '(') ? read_call(r, name) : look_up(r, name);
    }
    for (const infix *o = next_operator(r); o && o->level >= level; o = next_operator(r)) {
        advance(r, strlen(o->signs));
        left = apply(r, o, left, read_terms(r, o->level + 1));
    }
    return left;
}

static value read_choice(reader *r) {
    value condition = read_terms(r, 0);
    if (!accept(r, '?')) {
        return condition;
    }
    if (condition.operand.tensor) {
        return fail(r, "a number as the condition");
    }
    bool holds = dt_scalar_real(condition.operand.scalar) != 0;
    bool skipping = r->skipping;
    r->skipping = skipping || !holds;
    value yes = read_choice(r);
    expect(r, ':');
    r->skipping = skipping || holds;
    value no = read_choice(r);
    r->skipping = skipping;
    return holds ? yes : no;
}

dt_operand dt_chain_evaluate(dt_chain *chain, const char *text, const dt_names *names) {
    reader r = {.at = text, .chain.status = chain->status, .names = *names};
    while (strncmp(r.at + name_length(r.at), " = ", 3) == 0 &&
           r.names.count < DT_COUNT(r.names.entries)) {
        const char *name = r.at;
        advance(&r, name_length(name) + 3);
        dt_names_add(&r.names, name, dt_chain_reduce_partials(&r.chain, read_choice(&r).operand));
        expect(&r, ';');
    }
    dt_operand result = read_choice(&r).operand;
    if (*r.at) {
        fail(&r, "its end");
    }
    dt_tensor *made = NULL;
    dt_status status = dt_chain_end(&r.chain, result, result.tensor ? &made : NULL);
    return status == DT_OK && !made ? result : dt_chain_adopt(chain, status, &made);
}

dt_operand dt_chain_evaluate_with(dt_chain *chain, const char *text, const char *variables,
                                  const dt_operand *values) {
    dt_names names = {0};
    for (const char *name = variables; *name; name += strspn(name, ", ")) {
        dt_names_add(&names, name, *values++);
        name += strcspn(name, ",");
    }
    return dt_chain_evaluate(chain, text, &names);
}

bool dt_expression_mentions(const char *text, const char *name) {
    for (; *text; text += dt_max((int64_t)name_length(text), 1)) {
        if (same_name(text, name)) {
            return true;
        }
    }
    return false;
}
