/* Fuzzes the parsers that are written in Lua, through texts.lua. The lines that run stand in for
 * the coverage that a compiler would record. */
#include <lauxlib.h>
#include <lualib.h>

#include "fuzz.h"

enum {
    COUNTERS = 1 << 14
};

__attribute__((used, section("__libfuzzer_extra_counters"))) static uint8_t counters[COUNTERS];

static unsigned previous_line;

static void count_line(lua_State *lua, lua_Debug *event) {
    (void)lua;
    unsigned line = (unsigned)event->currentline;
    counters[(previous_line * 331 + line) % COUNTERS]++;
    previous_line = line;
}

static void require_success(lua_State *lua, int status) {
    if (status != 0) {
        fprintf(stderr, "%s\n", lua_tostring(lua, -1));
        abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    static lua_State *lua;
    if (!lua) {
        lua = luaL_newstate();
        REQUIRE(lua);
        luaL_openlibs(lua);
        require_success(lua, luaL_dofile(lua, "spec/fuzz/texts.lua"));
        lua_sethook(lua, count_line, LUA_MASKLINE, 0);
    }
    previous_line = 0;
    lua_pushvalue(lua, -1);
    lua_pushlstring(lua, (const char *)data, bytes);
    require_success(lua, lua_pcall(lua, 1, 0, 0));
    return 0;
}
