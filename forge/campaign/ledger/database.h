// A SQLite connection with cached statements. Every failure throws wd::Error, naming the file.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <variant>

#include "forge/system/files.h"

struct sqlite3;
struct sqlite3_stmt;

namespace wd::forge {

// Reads a row's columns from left to right. NULL reads as zero or as empty.
class Row {
 public:
  explicit Row(sqlite3_stmt* statement) : statement_(statement) {}

  template <class... Values>
  void read(Values&... values) {
    (next(values), ...);
  }

 private:
  void next(std::int64_t& value);
  void next(int& value);
  void next(bool& value);
  void next(double& value);
  void next(std::string& value);

  sqlite3_stmt* statement_;
  int column_ = 0;
};

class Database {
 public:
  using Parameters = std::initializer_list<std::variant<std::int64_t, double, std::string_view>>;

  // A file that cannot be written is opened for reading.
  explicit Database(fs::path file);

  // Reads every page.
  void require_whole();

  // Threads and processes may share a database by making every call below inside one of these. They nest. An
  // exception undoes the outermost.
  void reading(const std::function<void()>& body) { transact("BEGIN", body); }
  void writing(const std::function<void()>& body) { transact("BEGIN IMMEDIATE", body); }

  // `visit` must not run the same statement.
  void query(std::string_view sql, Parameters parameters = {}, const std::function<void(Row)>& visit = {});
  void run_script(const char* sql);
  [[nodiscard]] std::int64_t last_id() const;

  // The first column of the last row; zero or empty if there is none.
  template <class T>
  T value(std::string_view sql, Parameters parameters = {}) {
    T result{};
    query(sql, parameters, [&](Row row) { row.read(result); });
    return result;
  }

 private:
  using Statement = std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)>;

  void open(std::string_view options);
  void transact(std::string_view begin, const std::function<void()>& body);
  sqlite3_stmt* prepare(std::string_view sql);
  void check(int code) const;

  fs::path file_;
  std::recursive_mutex mutex_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> connection_;
  std::map<std::string, Statement, std::less<>> statements_;
};

}  // namespace wd::forge
