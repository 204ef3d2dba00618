#include "forge/campaign/ledger/database.h"

#include <sqlite3.h>

#include <array>

#include "base/error.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr int kLockWaitMs = 60'000;

// By the file's header. Such a log needs memory that all its users share, which a network file system cannot give.
// Read through SQLite, since closing a descriptor of our own would drop the locks of this process's other connections.
bool has_write_ahead_log(sqlite3* connection) {
  sqlite3_file* file = nullptr;
  std::array<char, 19> header{};
  sqlite3_file_control(connection, "main", SQLITE_FCNTL_FILE_POINTER, static_cast<void*>(&file));
  if (file != nullptr && file->pMethods != nullptr) file->pMethods->xRead(file, header.data(), header.size(), 0);
  return header.back() == 2;
}

struct Binder {
  sqlite3_stmt* statement;
  int index;

  int operator()(std::int64_t value) const { return sqlite3_bind_int64(statement, index, value); }
  int operator()(double value) const { return sqlite3_bind_double(statement, index, value); }
  int operator()(std::string_view value) const {
    // A null pointer would bind NULL.
    return sqlite3_bind_text64(statement, index, value.empty() ? "" : value.data(), value.size(), SQLITE_STATIC,
                               SQLITE_UTF8);
  }
};

}  // namespace

void Row::next(std::int64_t& value) { value = sqlite3_column_int64(statement_, column_++); }
void Row::next(int& value) { value = sqlite3_column_int(statement_, column_++); }
void Row::next(bool& value) { value = sqlite3_column_int64(statement_, column_++) != 0; }
void Row::next(double& value) { value = sqlite3_column_double(statement_, column_++); }

void Row::next(std::string& value) {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_, column_));
  value.assign(bytes == nullptr ? "" : bytes, sqlite3_column_bytes(statement_, column_++));
}

Database::Database(fs::path file) : file_(std::move(file)), connection_(nullptr, sqlite3_close) {
  open("");
  const bool logged = has_write_ahead_log(connection_.get());
  if (sqlite3_db_readonly(connection_.get(), "main") == 1) {
    // With its log folded in, such a file can be read without making the log's index.
    if (logged && !fs::exists(file_.string() + "-wal")) open("?immutable=1");
    return;
  }
  // An exclusive lock lets the log be folded in without shared memory.
  if (logged) run_script("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = DELETE; PRAGMA locking_mode = NORMAL");
  run_script("PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON");
}

void Database::open(std::string_view options) {
  const std::string path = replace_all(replace_all(replace_all(file_, "%", "%25"), "?", "%3f"), "#", "%23");
  sqlite3* connection = nullptr;
  const int code = sqlite3_open_v2(fmt::format("file:{}{}", path, options).c_str(), &connection,
                                   SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_URI, nullptr);
  connection_.reset(connection);
  check(code);
  sqlite3_busy_timeout(connection, kLockWaitMs);
}

void Database::require_whole() {
  std::string finding;
  reading([&] { finding = value<std::string>("PRAGMA quick_check(1)"); });
  if (finding != "ok") fail(ErrorKind::kBadFile, "{}: it is damaged: {}", file_.string(), split(finding, '\n').back());
}

void Database::transact(std::string_view begin, const std::function<void()>& body) {
  const std::lock_guard lock(mutex_);
  if (sqlite3_get_autocommit(connection_.get()) == 0) {
    body();
    return;
  }
  query(begin);
  try {
    body();
    query("COMMIT");
  } catch (...) {
    sqlite3_exec(connection_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

sqlite3_stmt* Database::prepare(std::string_view sql) {
  const auto found = statements_.find(sql);
  if (found != statements_.end()) return found->second.get();
  sqlite3_stmt* statement = nullptr;
  check(sqlite3_prepare_v2(connection_.get(), sql.data(), static_cast<int>(sql.size()), &statement, nullptr));
  statements_.emplace(sql, Statement(statement, sqlite3_finalize));
  return statement;
}

void Database::query(std::string_view sql, Parameters parameters, const std::function<void(Row)>& visit) {
  const Statement in_use(prepare(sql), sqlite3_reset);
  int index = 0;
  for (const auto& parameter : parameters) check(std::visit(Binder{in_use.get(), ++index}, parameter));
  int code = sqlite3_step(in_use.get());
  for (; code == SQLITE_ROW; code = sqlite3_step(in_use.get())) {
    if (visit) visit(Row(in_use.get()));
  }
  check(code);
}

void Database::run_script(const char* sql) { check(sqlite3_exec(connection_.get(), sql, nullptr, nullptr, nullptr)); }

std::int64_t Database::last_id() const { return sqlite3_last_insert_rowid(connection_.get()); }

void Database::check(int code) const {
  if (code == SQLITE_OK || code == SQLITE_DONE) return;
  fail(ErrorKind::kBadFile, "{}: {}", file_.string(), sqlite3_errmsg(connection_.get()));
}

}  // namespace wd::forge
