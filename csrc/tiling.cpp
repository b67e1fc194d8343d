#include "tiling.h"

#include <algorithm>

Tiling Tiler::build(const Step& step, const int32_t* rows, int count, int heads) {
    pages_ = step.pages;
    rows_.resize(count);
    int longest = 0;
    for (int i = 0; i < count; i++) {
        rows_[i] = rows ? rows[i] : i;
        longest = std::max(longest, step.positions[rows_[i]] + 1);
    }
    // A tile's scores should stay in a core's second-level cache.
    const int most_rows = std::max(1, (longest > 2048 ? 24 : 48) / std::max(heads, 1));
    tiles_.clear();
    segments_.clear();
    for (int first = 0, end; first < count; first = end) {
        sequences_.clear();
        for (end = first; end < count && end - first < most_rows; end++) {
            const int table = step.tables[rows_[end]], length = step.positions[rows_[end]] + 1;
            if (end > first && pages_[table] != pages_[sequences_[0].table]) break;
            if (end == first || table != sequences_.back().table)
                sequences_.push_back({end - first, 0, table, 0});
            sequences_.back().end_query = end - first + 1;
            sequences_.back().end = std::max(sequences_.back().end, length);
        }
        const int first_segment = int(segments_.size());
        split(0, int(sequences_.size()), 0);
        const bool related =
            first && pages_[step.tables[rows_[first - 1]]] == pages_[sequences_[0].table];
        const int first_relative = related ? tiles_.back().first_relative : int(tiles_.size());
        tiles_.push_back({&rows_[first], first, end - first, first_segment, int(segments_.size()),
                          first_relative, 0});
        tiles_[first_relative].relatives++;
    }
    for (Tile& tile : tiles_) tile.relatives = tiles_[tile.first_relative].relatives;
    return {tiles_.data(), segments_.data(), int(tiles_.size()), most_rows, longest};
}

int32_t Tiler::page_of(const Sequence& sequence, int page) const {
    return page * PAGE_TOKENS < sequence.end ? pages_[sequence.table + page] : -1;
}

// The sequences agree on `page`: one segment covers them for as long as they go on agreeing.
void Tiler::split(int first, int end, int page) {
    const Sequence* begin = sequences_.data() + first;
    const auto agree = [&](int at) {
        const int32_t id = page_of(*begin, at);
        return id >= 0 && std::all_of(begin + 1, begin + (end - first),
                                      [&](const Sequence& s) { return page_of(s, at) == id; });
    };
    int next = page + 1, longest = 0;
    while (agree(next)) next++;
    for (int i = first; i < end; i++) longest = std::max(longest, sequences_[i].end);
    segments_.push_back({begin->first_query, sequences_[end - 1].end_query, begin->table, page,
                         std::min(longest, next * PAGE_TOKENS)});
    for (int i = first, j; i < end; i = j) {
        const int32_t id = page_of(sequences_[i], next);
        for (j = i + 1; j < end && page_of(sequences_[j], next) == id;) j++;
        if (id >= 0) split(i, j, next);
    }
}
